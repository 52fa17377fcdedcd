// The table of recent rollouts.

import { formatLink } from "./api.js";
import { createHtml, formatReturn, getElement } from "./dom.js";
import { formatTask } from "./form.js";

const MAX_ENTRIES = 8;

export class RolloutHistory {
  entries = []; // { number, request, reading, rollout }, newest first

  constructor(onSelect) {
    this.onSelect = onSelect;
  }

  addEntry(fields) {
    const entry = { number: (this.entries[0]?.number ?? 0) + 1, ...fields };
    this.entries = [entry, ...this.entries].slice(0, MAX_ENTRIES);
    return entry;
  }

  /** Draw the table with `selected`, which may be null, highlighted. */
  drawTable(selected) {
    this.selected = selected;
    const focusedNumber = document.activeElement.dataset.number;
    getElement("history").hidden = !this.entries.length;
    getElement("history-rows").replaceChildren(...this.entries.map((entry) => this.#createRow(entry)));
    if (focusedNumber) document.querySelector(`[data-number="${focusedNumber}"]`)?.focus();
  }

  #createRow(entry) {
    const { number, request, rollout } = entry;
    const button = createHtml("button", { type: "button", "data-number": number }, request.instruction);
    button.onclick = () => this.onSelect(entry);
    const details = createHtml("small", {}, `${formatTask(request) || "no task"}, seed ${request.seed}`);
    const link = createHtml("a", { href: formatLink(request), target: "_blank" }, "Link");
    const cells = [[number], [button, details], [formatReturn(rollout.episode_return)], [formatReturn(rollout.optimum)], [link]];
    const row = createHtml("tr", { "aria-current": entry === this.selected });
    row.append(...cells.map((children) => createHtml("td", {}, ...children)));
    return row;
  }
}
