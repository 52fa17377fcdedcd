// The frames and the state that an agent with cameras acts on, where there is no environment.

import { createHtml, getElement } from "./dom.js";

export class ObservationForm {
  #previews = new Map(); // an <img> for each camera, whose source is the frame as a data URL

  constructor(agent, defaultState) {
    this.stateNames = agent.observations;
    for (const camera of Object.keys(agent.cameras)) {
      const input = createHtml("input", { type: "file", accept: "image/png, image/jpeg" });
      const preview = createHtml("img", { alt: "", hidden: "" });
      const reader = new FileReader();
      reader.onload = () => Object.assign(preview, { src: reader.result, hidden: false });
      input.onchange = () => input.files.length && reader.readAsDataURL(input.files[0]);
      getElement("cameras").append(createHtml("label", {}, camera, input, preview));
      this.#previews.set(camera, preview);
    }
    getElement("state").value = defaultState.map((value) => Number(value.toPrecision(6))).join(", ");
    getElement("state").title = this.stateNames.join(", ");
    getElement("state-field").hidden = !this.stateNames.length;
    getElement("observation").hidden = false;
    getElement("score").hidden = true;
  }

  /** Throws an Error whose message can be shown to the user. */
  getObservation() {
    const frames = [...this.#previews].map(([camera, preview]) => {
      if (preview.hidden) throw new Error(`Choose a frame for the camera ${camera}, then run again.`);
      return [camera, preview.src];
    });
    const values = (getElement("state").value.match(/[^\s,[\]]+/g) ?? []).map(Number);
    if (values.length !== this.stateNames.length || !values.every(Number.isFinite)) {
      throw new Error(`The state must be ${this.stateNames.length} numbers: ${this.stateNames.join(", ")}.`);
    }
    return Object.fromEntries([...frames, ...this.stateNames.map((name, index) => [name, values[index]])]);
  }
}
