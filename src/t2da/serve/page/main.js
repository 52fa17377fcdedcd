// Loads the page, sends rollout requests, and shows their results.

import { fetchJson, formatLink, parseLink } from "./api.js";
import { drawTaskMap } from "./charts.js";
import { createHtml, formatNumber, formatReturn, getElement, setText } from "./dom.js";
import { formatTask, RequestForm } from "./form.js";
import { RolloutHistory } from "./history.js";
import { ObservationForm } from "./observation.js";
import { Stage } from "./stage.js";

const LOAD_TIMEOUT_MS = 30_000;
const MAX_LISTED_NAMES = 5;
const IMAGINED_NOTE = "This run has no environment, so the episode is predicted by a model learned from its data.";
const rolloutHistory = new RolloutHistory(showEntry);
let agent, overview, form, observationForm, stage, shownReading;
let pendingRequest = null; // an AbortController

const formatList = (items) => new Intl.ListFormat("en-GB").format(items);
const formatNames = (names) => (names.length > MAX_LISTED_NAMES ? `${names.length} values` : formatList(names));

function showIntroduction() {
  const facts = [overview.simulator ?? "no environment", `${agent.policy} policy`];
  getElement("facts").append(...facts.map((fact) => createHtml("li", {}, fact)));
  const ranges = Object.entries(overview.value_ranges).map(
    ([name, [low, high]]) => `${name} from ${formatNumber(low, 4)} to ${formatNumber(high, 4)}`,
  );
  const isPosition = overview.axes.length === agent.observations.length;
  const state = isPosition ? "its position in a plane" : formatNames(agent.observations);
  const cameras = Object.keys(agent.cameras).map((name) => `the camera ${name}`);
  const observations = formatList(agent.observations.length ? [...cameras, state] : cameras);
  setText(
    "introduction",
    `This agent learned to follow instructions from logged episodes of ${agent.training_tasks} tasks. ` +
      `It observes ${observations}, and controls ${formatNames(agent.actions)}.`,
  );
  setText(
    "usage",
    "Ask for a task like the examples, in your own words." +
      (ranges.length ? ` Training covered ${formatList(ranges)}.` : ""),
  );
}

function showStatus(status, message) {
  setText("status", status);
  setText("problem", message);
  getElement("episode").dataset.status = status.toLowerCase();
  getElement("cancel").hidden = !pendingRequest;
  getElement("episode").scrollIntoView({ block: "nearest" });
}

function showReading(reading) {
  shownReading = reading;
  const interpretation = reading?.interpretation;
  getElement("interpretation").hidden = !interpretation;
  const values = Object.entries(interpretation?.values ?? {});
  setText("restated", interpretation?.instruction);
  if (values.length && interpretation.instruction === reading.instruction) getElement("restated").hidden = true;
  getElement("values").replaceChildren(
    ...values.map(([name, value]) => createHtml("li", {}, `${name} = ${formatNumber(value, 6)}`)),
  );
  drawTaskMap(getElement("map"), overview.map, reading);
  const nearest = reading?.nearest ?? [];
  getElement("nearest").replaceChildren(...nearest.map((task) => createHtml("li", {}, task.instruction)));
}

/** `entry` is from the history, or null for an empty stage. */
function showRollout(entry) {
  const rollout = entry?.rollout;
  const task = entry && formatTask(entry.request);
  const optimum = Number.isFinite(rollout?.optimum) ? `best possible ${formatReturn(rollout.optimum)}` : "";
  const requirement = !overview.simulator ? "needs an environment" : entry ? "needs a known task" : "";
  setText("return", formatReturn(rollout?.episode_return));
  getElement("return").classList.toggle("unknown", !task);
  setText("return-detail", task ? optimum : requirement);
  setText("scored", task && `Scored as: ${task}`);
  getElement("imagined").hidden = !rollout?.imagined;
  setText("note", rollout?.imagined ? IMAGINED_NOTE : rollout?.note);
  rolloutHistory.drawTable(entry);
  stage.showRollout(entry, rolloutHistory.entries.filter((other) => other !== entry));
}

/** Abort any pending request, and show `request` in the form, the heading and the address bar. */
function selectRequest(request) {
  pendingRequest?.abort();
  pendingRequest = null;
  form.setRequest(request);
  setText("submitted", request.instruction);
  history.replaceState(null, "", formatLink(request));
}

function showEntry(entry) {
  selectRequest(entry.request);
  showReading(entry.reading);
  showRollout(entry);
  showStatus("Accepted");
}

function finishRequest(status, message) {
  pendingRequest?.abort();
  pendingRequest = null;
  showStatus(status, message);
}

function fetchRollout(request, signal) {
  if (!observationForm) return fetchJson("playground/rollout", { body: request, signal });
  const body = { instruction: request.instruction, seed: request.seed, observation: observationForm.getObservation() };
  return fetchJson("playground/chunk", { body, signal });
}

async function submitRequest(request) {
  selectRequest(request);
  const { signal } = (pendingRequest = new AbortController());
  if (matchMedia("(pointer: coarse)").matches) document.activeElement.blur(); // closes the on-screen keyboard
  showReading(null);
  showRollout(null);
  const pendingStatus = overview.view === "video" ? "Rendering" : "Running";
  showStatus(pendingStatus);
  try {
    const reading = await fetchJson("playground/interpret", { body: { instruction: request.instruction }, signal });
    showReading(reading);
    if (reading.refusal) {
      const ending = reading.refusal.endsWith("?") ? "" : ".";
      return finishRequest("Refused", `The agent will not move: ${reading.refusal}${ending}`);
    }
    showStatus(pendingStatus); // the interpretation has changed the layout
    if (agent.needs_rewards && overview.simulator && !formatTask(request)) {
      getElement("options").open = true;
      return finishRequest("Stopped", "This agent needs rewards while it acts. Choose the task that gives them.");
    }
    const rollout = await fetchRollout(request, signal);
    pendingRequest = null;
    showRollout(rolloutHistory.addEntry({ request, reading, rollout }));
    showStatus("Accepted");
  } catch (error) {
    if (!signal.aborted) finishRequest("Stopped", error.message);
  }
}

function cancelRequest() {
  if (pendingRequest) finishRequest("Canceled");
}

function submitLinkedRequest() {
  const request = parseLink(location.hash);
  if (request) submitRequest(request);
}

function buildPage() {
  document.querySelector("main").hidden = false;
  showIntroduction();
  form = new RequestForm(overview, submitRequest);
  if (overview.view === "chunk") observationForm = new ObservationForm(agent, overview.default_state);
  stage = new Stage(overview);
  new ResizeObserver(() => drawTaskMap(getElement("map"), overview.map, shownReading)).observe(getElement("map"));
  getElement("cancel").onclick = cancelRequest;
  addEventListener("keydown", (event) => event.key === "Escape" && cancelRequest());
  addEventListener("hashchange", submitLinkedRequest);
  showRollout(null);
  getElement("instruction").focus();
  submitLinkedRequest();
}

async function loadPage() {
  const options = { signal: AbortSignal.timeout(LOAD_TIMEOUT_MS) };
  try {
    [agent, overview] = await Promise.all([fetchJson("agent", options), fetchJson("playground", options)]);
  } catch (error) {
    const needsToken = error.status === 401;
    setText("failure", needsToken ? getElement("token").value && "That is not this server's token." : error.message);
    if (needsToken) getElement("unlock").hidden = false;
    return getElement("token").focus();
  }
  setText("failure", null);
  getElement("unlock").hidden = true;
  if (!stage) buildPage();
}

getElement("unlock").onsubmit = (event) => {
  event.preventDefault();
  loadPage();
};
loadPage();
