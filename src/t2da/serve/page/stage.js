// Shows one rollout, and keeps its path or video, time plots and slider at the same step.

import { drawPath, drawTimePlots } from "./charts.js";
import { createHtml, getElement, setText } from "./dom.js";

const reducedMotion = matchMedia("(prefers-reduced-motion: reduce)");
const PLOTS_HELP =
  "Each plot runs from the first step to the last, and gray lines are other rollouts. " +
  "Good: what the instruction names reaches its target, and stays there.";

function getHelp(view) {
  const help = {
    path:
      "The agent's position, seen from above. The ring is the start, and numbered paths are other rollouts. " +
      "Good: a direct path that stops at the goal.",
    video: "The environment's own rendering. Good: it does what the instruction asks.",
    plots: PLOTS_HELP,
    chunk:
      "This run has no environment, so the plots show the next actions that the agent predicts from your frames. " +
      "Gray lines are other requests. Good: they change as the instruction and the frames do.",
  };
  return help[view];
}

export class Stage {
  rollout = null;
  otherEntries = [];
  updaters = [];
  position = 0; // an index into `rollout.steps`, fractional during playback

  constructor(overview) {
    this.overview = overview;
    setText("plots-help", PLOTS_HELP);
    getElement("replay").onclick = () => this.startPlayback();
    getElement("time").oninput = ({ target }) => this.seekPosition(target.valueAsNumber);
    if (overview.view === "path") new ResizeObserver(() => this.drawView()).observe(getElement("stage"));
  }

  /** `entry` is null for an empty stage. `otherEntries` are drawn behind it, for comparison. */
  showRollout(entry, otherEntries) {
    cancelAnimationFrame(this.animationFrame);
    this.rollout = entry?.rollout;
    this.otherEntries = otherEntries;
    this.lastIndex = this.position = getElement("time").max = entry ? this.rollout.steps.length - 1 : 0;
    this.drawView();
    if (entry && !reducedMotion.matches) this.startPlayback();
  }

  drawView() {
    const { rollout, overview, otherEntries } = this;
    const container = getElement("stage");
    const view = overview.view === "path" ? "path" : rollout?.video ? "video" : rollout ? "plots" : "empty";
    container.className = view;
    container.replaceChildren();
    setText("stage-help", getHelp(view === "empty" || overview.view === "chunk" ? overview.view : view));
    getElement("transport").hidden = !rollout;
    getElement("features").hidden = !rollout || view === "plots";
    this.video = null;
    const plotsContainer = view === "plots" ? container : getElement("plots");
    this.updaters = rollout ? [drawTimePlots(plotsContainer, rollout, otherEntries)] : [];
    if (view === "path") this.updaters.push(drawPath(container, overview, rollout, otherEntries));
    if (view === "video" && rollout.video.startsWith("data:video/")) {
      this.video = createHtml("video", { src: rollout.video, playsinline: "", "aria-label": "The episode" });
      this.video.muted = true;
      this.position = 0;
      container.append(this.video);
    } else if (view === "video") {
      container.append(createHtml("img", { src: rollout.video, alt: "The episode" }));
    }
    this.setPosition(this.position);
  }

  setPosition(position) {
    if (!this.rollout) return;
    this.position = position;
    for (const update of this.updaters) update(position);
    const { steps } = this.rollout;
    getElement("time").value = Math.round(position);
    setText("clock", `step ${steps[Math.round(position)]} of ${steps.at(-1)}`);
  }

  seekPosition(position) {
    cancelAnimationFrame(this.animationFrame);
    this.setPosition(position);
    this.video?.pause();
    if (this.video?.duration) this.video.currentTime = (this.video.duration * position) / this.lastIndex;
  }

  startPlayback() {
    this.seekPosition(0);
    const { video } = this;
    // A browser may block playback until the user presses Replay.
    video?.play().catch((error) => error.name === "NotAllowedError" && this.seekPosition(0));
    const [startTime, duration] = [performance.now(), Math.min(100 * this.lastIndex, 5000)];
    const drawFrame = () => {
      const fraction = video ? video.currentTime / video.duration || 0 : (performance.now() - startTime) / duration;
      const hasEnded = fraction >= 1 || video?.ended;
      this.setPosition(hasEnded ? this.lastIndex : fraction * this.lastIndex);
      if (!hasEnded) this.animationFrame = requestAnimationFrame(drawFrame);
    };
    drawFrame();
  }
}
