// Elements are built only here, from text nodes, so user text is never parsed as markup.

export const getElement = (id) => document.getElementById(id);

function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const createHtml = (tag, attributes = {}, ...children) =>
  fillElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes = {}, ...children) =>
  fillElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Set an element's text, and hide the element if `text` is empty. */
export function setText(id, text) {
  getElement(id).textContent = text ?? "";
  getElement(id).hidden = !text;
}

/** `digits` significant digits, or a dash for a value that is not finite. */
export function formatNumber(value, digits = 3) {
  if (!Number.isFinite(value)) return "–";
  const isTiny = value && Math.abs(value) < 1e-3;
  const rounded = Number(value.toPrecision(digits));
  return (isTiny ? rounded.toExponential() : String(rounded)).replaceAll("-", "−");
}

export const formatReturn = (value) => (Number.isFinite(value) ? value.toFixed(2).replace("-", "−") : "–");
