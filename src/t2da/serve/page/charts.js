// The path, the task map and the time plots. An animated chart returns a function that sets its position.

import { createHtml, createSvg, formatNumber } from "./dom.js";

const TICK_SPACING = 56; // minimum, in pixels
const getRange = (values) => [Math.min(...values), Math.max(...values)];
const formatPoints = (points) => points.map((point) => point.map((value) => value.toFixed(1))).join(" ");
const createPolyline = (points, type = "") => createSvg("polyline", { points: formatPoints(points), class: type });
const createCircle = ([cx, cy], r, type, ...children) => createSvg("circle", { cx, cy, r, class: type }, ...children);
const createLabel = ([x, y], text, type) => createSvg("text", { x, y, class: type }, text);
const createLine = ([x1, y1], [x2, y2], type) => createSvg("line", { x1, y1, x2, y2, class: type });
const getFinitePath = (rollout) => (rollout?.path ?? []).filter((point) => point.every(Number.isFinite));

/** An SVG in pixel coordinates that fills `container` and fits `points`, with one scale for both axes. */
function createViewport(container, points, margin, description) {
  const size = [container.clientWidth, container.clientHeight];
  const ranges = [0, 1].map((axis) => getRange(points.map((point) => point[axis])));
  const scales = ranges.map(([low, high], axis) => Math.max(size[axis] - 2 * margin, 1) / (high - low));
  const scale = Number.isFinite(Math.min(...scales)) ? Math.min(...scales) : 1;
  const center = ranges.map(([low, high]) => (low + high) / 2);
  const svg = createSvg("svg", { viewBox: `0 0 ${size.join(" ")}`, role: "img", "aria-label": description });
  container.replaceChildren(svg);
  const toPixels = ([x, y]) => [size[0] / 2 + (x - center[0]) * scale, size[1] / 2 - (y - center[1]) * scale];
  const bounds = center.map((middle, axis) => [-1, 1].map((side) => middle + (side * size[axis]) / 2 / scale));
  return { svg, toPixels, size, scale, bounds };
}

/** Round values in [low, high], at least `minStep` apart. */
function computeTicks([low, high], minStep) {
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(minStep))).find((n) => n >= minStep);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

function drawAxes({ svg, toPixels, size: [width, height], scale, bounds }, names) {
  for (const value of computeTicks(bounds[0], TICK_SPACING / scale)) {
    const [x] = toPixels([value, 0]);
    svg.append(createLine([x, 0], [x, height], value ? "grid" : "axis"));
    if (x > 44 && x < width - 32) svg.append(createLabel([x + 5, height - 7], formatNumber(value), "tick"));
  }
  for (const value of computeTicks(bounds[1], TICK_SPACING / scale)) {
    const [, y] = toPixels([0, value]);
    svg.append(createLine([0, y], [width, y], value ? "grid" : "axis"));
    if (y > 40 && y < height - 18) svg.append(createLabel([7, y - 5], formatNumber(value), "tick"));
  }
  const [xName, yName] = ["x", "y"].map((axis, i) => (names[i] === axis ? axis : `${axis} (${names[i]})`));
  svg.append(createLabel([width - 8, height - 24], `${xName} →`, "axis-name horizontal"));
  svg.append(createLabel([7, 18], `↑ ${yName}`, "axis-name"));
}

export function drawPath(container, { extent, axes }, rollout, otherEntries) {
  const path = getFinitePath(rollout);
  const otherPaths = otherEntries.map((entry) => getFinitePath(entry.rollout));
  // Most of the data's range is always in view, so that the scale rarely changes between rollouts.
  const corners = [0.1, 0.9].map((fraction) => extent.map(([low, high]) => low + fraction * (high - low)));
  const points = [...corners, ...path, ...otherPaths.flat(), ...(rollout?.goal ? [rollout.goal] : [])];
  const summary = path.length ? `ends at ${path.at(-1).map((value) => formatNumber(value)).join(", ")}` : "is empty";
  const viewport = createViewport(container, points, 36, `The agent's path, which ${summary}`);
  const { svg, toPixels } = viewport;

  drawAxes(viewport, axes);
  otherPaths.forEach((otherPath, index) => {
    if (!otherPath.length) return;
    const [x, y] = toPixels(otherPath.at(-1));
    svg.append(createPolyline(otherPath.map(toPixels), "other"), createCircle([x, y], 9, "other-end"));
    svg.append(createLabel([x, y + 4], otherEntries[index].number, "other-number"));
  });
  if (rollout?.goal) {
    const [x, y] = toPixels(rollout.goal);
    const offset = rollout.goal[1] < (path[0]?.[1] ?? 0) ? 31 : -23; // on the side opposite the path
    svg.append(createCircle([x, y], 17, "goal"), createLabel([x, y + offset], "goal", "goal-name"));
  }
  if (!path.length) return () => {};

  const pixels = path.map(toPixels);
  const [trail, robot] = [createPolyline([], "trail"), createCircle(pixels[0], 9, "robot")];
  const markers = pixels.length > 50 ? [] : pixels.map((pixel) => createCircle(pixel, 3.5, "step-marker"));
  svg.append(trail, ...markers, createCircle(pixels[0], 6, "start"), robot);
  return (position) => {
    const step = Math.min(Math.floor(position), pixels.length - 1);
    const [from, to] = [pixels[step], pixels[step + 1] ?? pixels[step]];
    const current = from.map((value, axis) => value + (position - step) * (to[axis] - value));
    trail.setAttribute("points", formatPoints([...pixels.slice(0, step + 1), current]));
    robot.setAttribute("cx", current[0]);
    robot.setAttribute("cy", current[1]);
    markers.forEach((marker, index) => marker.setAttribute("opacity", Number(index <= step)));
  };
}

export function drawTaskMap(container, trainingTasks, reading) {
  const points = [...trainingTasks, ...(reading ? [reading] : [])].map((task) => task.point);
  const { svg, toPixels } = createViewport(container, points, 16, "The embeddings of the tasks");
  const createMarker = (task, radius, type) =>
    createCircle(toPixels(task.point), radius, type, createSvg("title", {}, task.instruction));
  svg.append(...trainingTasks.map((task) => createMarker(task, 3.5, "training")));
  if (!reading) return;
  const state = reading.refusal ? "refused" : "";
  svg.append(
    ...reading.nearest.map((task) => createLine(toPixels(reading.point), toPixels(task.point), "link")),
    ...reading.nearest.map((task) => createMarker(task, 4, "nearest")),
    createMarker(reading, 13, `halo ${state}`),
    createMarker(reading, 6, `query ${state}`),
  );
}

/** One plot for each series of `rollout`, over the same series of the other rollouts. */
export function drawTimePlots(container, rollout, otherEntries) {
  const rollouts = [...otherEntries.map((entry) => entry.rollout), rollout];
  const lastStep = Math.max(...rollouts.map(({ steps }) => steps.at(-1)));
  const plots = rollout.series.map(({ name, kind, values }, seriesIndex) => {
    const curves = rollouts.map(({ steps, series }) =>
      (series[seriesIndex]?.values ?? []).map((value, i) => [steps[i], value]).filter(([, value]) => value !== null),
    );
    const finiteValues = curves.flat().map(([, value]) => value);
    const [low, high] = finiteValues.length ? getRange(finiteValues) : [0, 0];
    const toViewBox = ([step, value]) => [
      (1000 * step) / lastStep,
      high > low ? 950 - (900 * (value - low)) / (high - low) : 500,
    ];
    const [cursor, readout] = [createLine([0, 0], [0, 1000], "cursor"), createHtml("b")];
    const summary = `${kind}, ${formatNumber(low)} to ${formatNumber(high)}`;
    const svg = createSvg(
      "svg",
      { viewBox: "0 0 1000 1000", preserveAspectRatio: "none", role: "img", "aria-label": `${name}, ${summary}` },
      cursor,
      ...curves.map((curve, index) => createPolyline(curve.map(toViewBox), index < otherEntries.length ? "other" : "")),
    );
    const caption = createHtml("figcaption", {}, createHtml("span", {}, name), readout);
    const element = createHtml("figure", { class: kind }, caption, svg, createHtml("small", {}, summary));
    return { element, cursor, readout, values };
  });
  container.replaceChildren(...plots.map((plot) => plot.element));
  return (position) => {
    const index = Math.round(position);
    for (const { cursor, readout, values } of plots) {
      cursor.setAttribute("transform", `translate(${(1000 * rollout.steps[index]) / lastStep})`);
      readout.textContent = formatNumber(values[Math.min(index, values.length - 1)]);
    }
  };
}
