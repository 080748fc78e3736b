// Renders the page state. User-supplied strings are inserted only as text nodes, never as HTML.

import { resolveUrl } from "./api.js";

const WIDTH = 1000;
const BADGE_RADIUS = 19;
const ORDINALS = ["", "1st", "2nd", "3rd", "4th", "5th", "6th", "7th"];
const MAX_REMAINING_COUNT = 500;

export const getElement = (id) => document.getElementById(id);
export const getPlanLabel = (ranking, index) => (index < ranking.task.plans.length ? "ABCDEF"[index] : "M");
const getColorClass = (ranking, index) => `plan-${index < ranking.task.plans.length ? index : "drawn"}`;

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const createHtml = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function toCanvasPoints(plan) {
  const { height } = getElement("canvas").viewBox.baseVal;
  return plan.map(([x, y]) => [x * WIDTH, y * height]);
}

// Returns the position nearest to a plan's endpoint that overlaps no other label and, if possible,
// no waypoint. The position is appended to `occupied`.
function findLabelPosition([x, y], occupied, waypoints) {
  const { height } = getElement("canvas").viewBox.baseVal;
  const clamp = (value, limit) => Math.min(limit - BADGE_RADIUS - 2, Math.max(BADGE_RADIUS + 2, value));
  const positions = [1.4, 2.6, 3.8, 5.5, 7.6].flatMap((distance) =>
    [0, 1, -1, 2, -2, 3, -3, 4].map((octant) => [
      clamp(x + distance * BADGE_RADIUS * Math.sin((octant * Math.PI) / 4), WIDTH),
      clamp(y - distance * BADGE_RADIUS * Math.cos((octant * Math.PI) / 4), height),
    ]),
  );
  const isClearOf = (points, margin) => ([a, b]) => points.every(([c, d]) => Math.hypot(a - c, b - d) > margin);
  const available = positions.filter(isClearOf(occupied, 2.1 * BADGE_RADIUS));
  occupied.push(available.find(isClearOf(waypoints, 1.3 * BADGE_RADIUS)) ?? available[0] ?? positions[0]);
  return occupied.at(-1);
}

function renderPlans(ranking) {
  const [occupied, waypoints] = [[], ranking.plans.flatMap(toCanvasPoints)];
  const layers = ranking.plans.map((plan, index) => {
    const points = toCanvasPoints(plan);
    const [endX, endY] = points.at(-1);
    const [x, y] = findLabelPosition(points.at(-1), occupied, waypoints);
    const attributes = { class: getColorClass(ranking, index), "data-plan": index };
    const strokes = ["hit-area", "casing", "line"].map((name) => createSvg("polyline", { class: name, points }));
    return [
      createSvg("g", attributes, ...strokes, createSvg("circle", { cx: endX, cy: endY, r: 6 })),
      createSvg(
        "g",
        attributes,
        createSvg("line", { x1: endX, y1: endY, x2: x, y2: y }),
        createSvg("circle", { cx: x, cy: y, r: BADGE_RADIUS }),
        createSvg("text", { x, y }, getPlanLabel(ranking, index)),
      ),
    ];
  });
  getElement("plans").replaceChildren(...layers.map(([line]) => line), ...layers.map(([, label]) => label));
}

function renderCards(ranking) {
  const cards = ranking.ranks.map((rank, index) => {
    const tied = ranking.ranks.filter((other) => other === rank).length > 1;
    const badge = createHtml("span", { class: `badge ${getColorClass(ranking, index)}` }, getPlanLabel(ranking, index));
    const rankLabel = createHtml("b", {}, rank ? `${ORDINALS[rank]}${tied ? ", tied" : ""}` : "");
    const critique = createHtml("small", {}, ranking.critiques[index] ?? "");
    const title = { "aria-label": `Critique plan ${getPlanLabel(ranking, index)}`, title: "Write a critique" };
    return createHtml(
      "li",
      { "data-plan": index },
      createHtml("button", { type: "button", class: "card" }, badge, rankLabel, critique),
      createHtml("button", { type: "button", "data-action": "editCritique", ...title }, "✎"),
    );
  });
  getElement("cards").replaceChildren(...cards);
}

export function renderScene({ ranking, image }) {
  getElement("goal").textContent = ranking?.task.goal ?? "";
  getElement("canvas").classList.toggle("hidden", !ranking);
  const frames = ranking?.task.frames ?? [];
  const createThumbnail = (frame, index) => {
    const alt = index < frames.length - 1 ? "An earlier frame" : "Now";
    const button = { type: "button", tabindex: -1, "data-frame": index, title: `${alt} (H)` };
    return createHtml("button", button, createHtml("img", { src: resolveUrl(frame), alt }));
  };
  getElement("history").replaceChildren(...frames.map(createThumbnail));
  if (!ranking) return;
  const heightRatio = image.naturalHeight / image.naturalWidth;
  getElement("canvas").setAttribute("viewBox", `0 0 ${WIDTH} ${WIDTH * heightRatio}`);
  getElement("canvas").style.setProperty("--height-ratio", heightRatio);
}

export function renderPathEditor({ editor }) {
  getElement("ranking-page").classList.toggle("drawing", Boolean(editor));
  const [cursor, ...points] = editor ? toCanvasPoints([editor.cursor, ...editor.points]) : [];
  const strokes = ["casing", "line"].map((name) => createSvg("polyline", { class: name, points }));
  const dots = points.map(([cx, cy]) => createSvg("circle", { cx, cy, r: 5 }));
  const ring = cursor ? [createSvg("circle", { class: "cursor", cx: cursor[0], cy: cursor[1], r: 12 })] : [];
  getElement("path-editor").replaceChildren(...strokes, ...dots, ...ring);
}

export function renderHighlight({ ranking, highlightIndex, frameIndex }) {
  for (const element of getElement("ranking-page").querySelectorAll("[data-plan]")) {
    element.classList.toggle("highlighted", Number(element.dataset.plan) === highlightIndex);
  }
  getElement("plans").classList.toggle("dimmed", highlightIndex !== null);
  getElement("foreground").replaceChildren(getElement("plans").querySelector(".highlighted")?.cloneNode(true) ?? "");
  if (!ranking) return;
  const visibleIndex = frameIndex ?? ranking.task.frames.length - 1;
  getElement("frame").setAttribute("href", resolveUrl(ranking.task.frames[visibleIndex]));
  getElement("overlay").classList.toggle("hidden", visibleIndex < ranking.task.frames.length - 1);
  const thumbnails = [...getElement("history").children];
  thumbnails.forEach((button, index) => button.classList.toggle("highlighted", index === visibleIndex));
}

function getHint({ ranking, editor, historyOffset }) {
  if (!ranking) return "";
  if (editor) return "Click or drag from the robot outwards, or use the arrows and Space. Enter finishes; with no points, it erases your path.";
  if (historyOffset !== null) return `Your saved answer, ${historyOffset + 1} back. Pick again and save to replace it; ] goes forward.`;
  if (ranking.tieNext) return "The next plan that you pick ties with the last.";
  return "Pick the plans from best to worst, by letter or by click. Arrows highlight one; H steps through the frames.";
}

export function renderPage(state) {
  const { ranking, editor, member, progress, errorMessage } = state;
  const remaining = `${progress.left}${progress.left < MAX_REMAINING_COUNT ? "" : "+"}`;
  getElement("progress").textContent = `${member.name} · ${progress.done} done · ${remaining} left`;
  getElement("admin").hidden = member.role !== "admin";
  getElement("empty").hidden = Boolean(ranking);
  getElement("empty").textContent = progress.left
    ? "The remaining scenes are on other people's screens. Enter looks again."
    : "Nothing is left for you to rank. Enter looks again.";
  getElement("status").textContent = errorMessage || getHint(state);
  getElement("status").classList.toggle("has-error", Boolean(errorMessage));

  const pressed = {
    toggleTie: ranking?.tieNext, toggleNoneAcceptable: ranking?.noneAcceptable,
    toggleGold: ranking?.gold, toggleDrawing: editor,
  };
  const getButton = (action) => getElement("actions").querySelector(`[data-action=${action}]`);
  for (const [action, value] of Object.entries(pressed)) getButton(action).ariaPressed = Boolean(value);
  getButton("toggleGold").hidden = member.role !== "admin";
  getButton("showNewer").disabled = state.historyOffset === null;
  getButton("submit").firstChild.textContent = editor ? "Finish the path" : ranking ? "Save" : "Look again";
  if (ranking) {
    renderPlans(ranking);
    renderCards(ranking);
  } else getElement("cards").replaceChildren();
  renderPathEditor(state);
  renderHighlight(state);
}
