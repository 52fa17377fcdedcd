// The form for a rollout request: an instruction, a seed, and the task that scores it.

import { createHtml, getElement } from "./dom.js";

export function formatTask({ task, params }) {
  const assignments = Object.entries(params).map((entry) => entry.join(" = "));
  return [task, ...assignments].filter(Boolean).join(", ");
}

export class RequestForm {
  #submittedInstruction = null;
  #isTaskBound = false; // whether the task belongs to a submitted instruction, so that an edit must clear it

  constructor(overview, onSubmit) {
    for (const { instruction, task } of overview.examples) {
      const button = createHtml("button", { type: "button" }, instruction);
      button.onclick = () => onSubmit({ instruction, task, params: {}, seed: this.#getRequest().seed });
      getElement("examples").append(button);
    }
    for (const { name, split, instruction } of overview.tasks) {
      getElement("task").append(createHtml("option", { value: name }, `${name} (${split}): ${instruction}`));
    }
    this.paramInputs = overview.params.map((name) => {
      const input = createHtml("input", { type: "number", step: "any", form: "request", "data-key": name });
      getElement("params").append(createHtml("label", {}, name, input));
      return input;
    });
    getElement("task-fields").hidden = !overview.tasks.length && !overview.params.length;
    if (getElement("task-fields").hidden) getElement("options-title").textContent = "Set the seed";
    getElement("task-fields").oninput = () => {
      this.#isTaskBound = getElement("instruction").value === this.#submittedInstruction;
    };
    getElement("instruction").oninput = () => {
      if (this.#isTaskBound) this.#setTask(null, {});
      this.#isTaskBound = false;
    };
    // A browser cannot report an invalid field inside a closed <details>.
    getElement("options").addEventListener("invalid", () => (getElement("options").open = true), true);
    getElement("request").onsubmit = (event) => {
      event.preventDefault();
      onSubmit(this.#getRequest());
    };
  }

  /** Fill in the form with a submitted request. */
  setRequest({ instruction, task, params, seed }) {
    getElement("instruction").value = instruction;
    getElement("seed").value = seed;
    this.#setTask(task, params);
    this.#submittedInstruction = getElement("instruction").value;
    this.#isTaskBound = true;
  }

  #setTask(task, params) {
    getElement("task").value = task ?? "";
    for (const input of this.paramInputs) input.value = params[input.dataset.key] ?? "";
  }

  #getRequest() {
    const filledInputs = this.paramInputs.filter((input) => input.value !== "");
    return {
      instruction: getElement("instruction").value,
      task: getElement("task").value || null,
      params: Object.fromEntries(filledInputs.map((input) => [input.dataset.key, input.valueAsNumber])),
      seed: getElement("seed").valueAsNumber || 0,
    };
  }
}
