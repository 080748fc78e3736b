// The ranking page's state, and its keyboard and pointer handlers.

import { callApi, loadImage } from "./api.js";
import { PathEditor } from "./path-editor.js";
import { PendingRanking } from "./pending-ranking.js";
import { getElement, getPlanLabel, renderHighlight, renderPage, renderPathEditor, renderScene } from "./view.js";

const MAX_TEXT_LENGTH = 1024;
const KEY_BINDINGS = {
  t: "toggleTie", "=": "toggleTie", backspace: "removeLast", n: "toggleNoneAcceptable", s: "skipTask",
  p: "toggleDrawing", w: "editCritique", g: "toggleGold", "[": "showOlder", "]": "showNewer",
  u: "undoSave", enter: "submit", h: "showFrame", escape: "cancel",
};
const ARROW_STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };

const state = {
  member: { name: "" },
  progress: { done: 0, left: 0 },
  ranking: null, // The PendingRanking of the displayed task.
  editor: null, // The PathEditor, while a path is being drawn.
  highlightIndex: null,
  frameIndex: null, // The displayed history frame; null is the current frame.
  historyOffset: null, // The offset of the displayed saved ranking; null for a new task.
  errorMessage: "",
  isBusy: false,
};

async function openRanking(ranking, historyOffset = null) {
  // Render nothing if the image fails to load, so that plans never overlay another scene's image.
  Object.assign(state, { ranking: null, editor: null, highlightIndex: null, frameIndex: null, historyOffset });
  try {
    state.image = ranking && (await loadImage(ranking.task.frames.at(-1)));
    state.ranking = ranking;
  } finally {
    renderScene(state);
  }
}

function openTask({ task, ...progress }) {
  state.progress = progress;
  return openRanking(task && PendingRanking.loadState(task));
}

const openNextTask = async () => openTask(await callApi("POST", "next"));

async function openSavedRanking(offset) {
  if (offset < 0) return openNextTask();
  const { task, answer } = await callApi("GET", `history?back=${offset}`);
  await openRanking(PendingRanking.fromSubmission(task, answer), offset);
}

async function submitRanking(skipReason) {
  const { id, body } = state.ranking.buildRequest(skipReason);
  const response = await callApi("PUT", `rankings/${id}`, body).catch((error) => {
    throw new Error(`Not saved. ${error.message} Your answer is still here: try again.`);
  });
  state.ranking.clearState();
  await openTask(response);
}

// Resolves to the typed text or the selected preset, or to null if the dialog is canceled.
function promptForText(dialog, initialText = "") {
  const input = dialog.querySelector("input");
  input.value = initialText;
  input.oninput = () =>
    input.setCustomValidity(input.value.length > MAX_TEXT_LENGTH ? `${MAX_TEXT_LENGTH} characters at most.` : "");
  input.oninput();
  dialog.onkeydown = (event) => {
    const preset = !input.value && dialog.querySelectorAll(".preset")[Number(event.key) - 1];
    if (!preset) return;
    event.preventDefault();
    preset.click();
  };
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () =>
      resolve(dialog.returnValue === "typed" ? input.value.trim() : dialog.returnValue || null);
  });
}

function finishPath() {
  state.ranking.setDrawnPath(state.editor.getPath());
  state.editor = null;
}

// The actions of each mode, keyed by the names in KEY_BINDINGS and in data-action attributes.
const NAVIGATION_ACTIONS = {
  showOlder: () => openSavedRanking((state.historyOffset ?? -1) + 1),
  showNewer: () => state.historyOffset !== null && openSavedRanking(state.historyOffset - 1),
  async undoSave() {
    const { id, task, answer } = await callApi("GET", "history");
    state.progress = await callApi("DELETE", `rankings/${id}`);
    await openRanking(PendingRanking.fromSubmission(task, answer));
  },
  submit: openNextTask,
};

const RANKING_ACTIONS = {
  ...NAVIGATION_ACTIONS,
  selectPlan: (index) => index < state.ranking.plans.length && state.ranking.toggleSelection(index),
  toggleTie: () => state.ranking.toggleTie(),
  removeLast: () => state.ranking.removeLast(),
  toggleNoneAcceptable: () => (state.ranking.noneAcceptable = !state.ranking.noneAcceptable),
  toggleGold: () => (state.ranking.gold = state.member.role === "admin" && !state.ranking.gold),
  toggleDrawing: () => Object.assign(state, { editor: new PathEditor(), frameIndex: null, highlightIndex: null }),
  cancel: () => Object.assign(state, { highlightIndex: null, frameIndex: null }),
  showFrame(index) {
    const count = state.ranking.task.frames.length;
    state.frameIndex = index ?? ((state.frameIndex ?? count - 1) + 1) % count;
  },
  moveCursor({ key }) {
    const count = state.ranking.plans.length;
    const index = state.highlightIndex ?? (ARROW_STEPS[key] > 0 ? -1 : 0);
    state.highlightIndex = (index + ARROW_STEPS[key] + count) % count;
  },
  selectAtCursor: () => state.highlightIndex !== null && state.ranking.toggleSelection(state.highlightIndex),
  async skipTask() {
    const reason = await promptForText(getElement("skip-dialog"));
    if (reason === "") throw new Error("A skip needs a reason.");
    if (reason) await submitRanking(reason);
  },
  async editCritique(index = state.highlightIndex) {
    if (index === null) throw new Error("First highlight a plan with the arrows, or click its ✎.");
    const [{ ranking }, dialog] = [state, getElement("critique-dialog")];
    dialog.querySelector("h2").textContent = `What is wrong with ${getPlanLabel(ranking, index)}?`;
    const text = await promptForText(dialog, ranking.critiques[index]);
    if (text) ranking.critiques[index] = text;
    else if (text === "") delete ranking.critiques[index];
  },
  submit() {
    if (!state.ranking.isComplete) throw new Error("Pick the plans from best to worst first. The last needs no pick.");
    return submitRanking();
  },
};

const DRAWING_ACTIONS = {
  submit: finishPath,
  toggleDrawing: finishPath,
  cancel: () => (state.editor = null),
  removeLast: () => state.editor.points.pop(),
  selectAtCursor: () => state.editor.addPoint(),
  moveCursor: ({ key, shiftKey }) => state.editor.moveCursor(key, shiftKey),
};

async function runAction(action) {
  if (state.isBusy) return;
  Object.assign(state, { isBusy: true, errorMessage: "" });
  try {
    const result = action();
    // Most actions are synchronous. Awaiting them could leave isBusy set for the next key event.
    if (result instanceof Promise) await result;
    if (state.historyOffset === null) state.ranking?.saveState();
  } catch (error) {
    state.errorMessage = error.message;
  }
  state.isBusy = false;
  renderPage(state);
}

function dispatchAction(name, argument) {
  const action = (state.editor ? DRAWING_ACTIONS : state.ranking ? RANKING_ACTIONS : NAVIGATION_ACTIONS)[name];
  if (action) runAction(() => action(argument));
}

function handleKeyDown(event) {
  if (event.target.closest("dialog") || event.metaKey || event.ctrlKey !== event.altKey) return;
  // A button or link that was focused with Tab handles Enter and Space itself.
  if (event.target.matches("a, button") && ["Enter", " "].includes(event.key)) return;
  const key = event.key.toLowerCase();
  const planCount = state.ranking?.task.plans.length ?? 0;
  const indices = ["abcdef", "123456"].map((keys) => [...keys].slice(0, planCount).indexOf(key));
  const planIndex = key === "m" ? planCount : Math.max(...indices);
  if (event.key in ARROW_STEPS) dispatchAction("moveCursor", event);
  else if (event.repeat) return;
  else if (key === " ") dispatchAction("selectAtCursor");
  else if (planIndex >= 0) dispatchAction("selectPlan", planIndex);
  else if (Object.hasOwn(KEY_BINDINGS, key)) dispatchAction(KEY_BINDINGS[key]);
  else return;
  event.preventDefault();
}

function getDataIndex(event, name) {
  const value = event.target.closest(`[data-${name}]`)?.dataset[name];
  return value === undefined ? undefined : Number(value);
}

function handleClick(event) {
  if (event.target.closest("dialog")) return;
  const action = event.target.closest("[data-action]")?.dataset.action;
  const [planIndex, frameIndex] = [getDataIndex(event, "plan"), getDataIndex(event, "frame")];
  if (event.detail) document.activeElement.blur();
  if (action === "submit" && event.detail > 1) return;
  if (action) dispatchAction(action, planIndex);
  else if (planIndex !== undefined) dispatchAction("selectPlan", planIndex);
  else if (frameIndex !== undefined) dispatchAction("showFrame", frameIndex);
}

function handlePointer(event) {
  if (state.isBusy) return;
  if (!state.editor) {
    state.highlightIndex = getDataIndex(event, "plan") ?? null;
    return renderHighlight(state);
  }
  if (!event.target.closest("#viewport")) return;
  const box = getElement("canvas").getBoundingClientRect();
  state.editor.setCursor([(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height]);
  if (event.buttons === 1) dispatchAction("selectAtCursor");
  renderPathEditor(state);
}

export function startApp() {
  document.addEventListener("keydown", handleKeyDown);
  getElement("ranking-page").addEventListener("click", handleClick);
  getElement("ranking-page").addEventListener("pointermove", handlePointer);
  getElement("canvas").addEventListener("pointerdown", (event) => state.editor && handlePointer(event));
  runAction(async () => {
    state.member = await callApi("GET", "me");
    await openNextTask();
  });
}
