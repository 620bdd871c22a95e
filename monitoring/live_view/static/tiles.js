// The wall of cameras. Only the tiles on the screen request pictures.
import { fetchApi, startPolling } from "./api.js";
import { $, createElement, createImage, markPressed, setText, syncChildren } from "./dom.js";
import { drawTile, findTrackAt, isTrackSelected } from "./overlay.js";
import { renderRoster } from "./person.js";
import { openSetup } from "./setup.js";
import { getCurrentSite, listSites, selectPerson, store, subscribe, updateStore } from "./store.js";

const MIN_TILE_WIDTH = 220; // CSS pixels, as are the next three
const CAPTION_HEIGHT = 34;
const GAP = 8;
const WALL_PADDING = 28;
const MAX_REQUESTED_CAMERA_COUNT = 64;
const SIDE_STEP = 160; // requested sizes are multiples of this
const MAX_SIDE = 1920;
const MAX_PICTURE_DELAY_MS = 5000;
const MAX_REPLAY_LAG_SECONDS = 2.5;

export const tiles = new Map(); // by camera name
const collator = new Intl.Collator(undefined, { numeric: true });
let pendingRequestTime = null; // of the oldest request for pictures that has had no answer

const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) target.tile.isVisible = isIntersecting;
});
const sizeObserver = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    Object.assign(target.tile, { width: contentRect.width, height: contentRect.height });
    if (target.tile.frame) drawTile(target.tile);
  }
});

function createTile({ camera }) {
  const tile = { name: camera, canvas: createElement("canvas"), width: 0, height: 0 };
  const toggleSize = () => updateStore({ enlargedCamera: store.enlargedCamera === camera ? null : camera });
  tile.nameButton = createElement("button", { className: "name", title: camera, onclick: toggleSize }, camera);
  tile.summary = createElement("span", { className: "muted" });
  tile.cause = createElement("p", { className: "cause" });
  const setupButton = createElement("button", { className: "setup", onclick: () => openSetup(camera) }, "Set up");
  const caption = createElement("figcaption", {}, tile.nameButton, tile.summary, setupButton);
  tile.figure = createElement("figure", {}, caption, tile.canvas, tile.cause);
  tile.figure.onpointerenter = () => updateStore({ hoveredCamera: camera });
  tile.figure.onpointerleave = () => updateStore({ hoveredCamera: null });
  tile.canvas.tile = tile;
  tile.canvas.onclick = (event) => {
    const track = findTrackAt(tile, event);
    if (track) selectTrack(tile, track);
    else toggleSize();
  };
  visibilityObserver.observe(tile.canvas);
  sizeObserver.observe(tile.canvas);
  tiles.set(camera, tile);
  return tile.figure;
}

function selectTrack(tile, { id, global_id }) {
  selectPerson(global_id ? { site: tile.site, global_id } : { camera: tile.name, track_id: id, level: tile.level });
}

// Returns the status and its cause.
function assessTile(tile, view) {
  if (store.connection !== "connected") return ["stale", "no connection to trackbus"];
  if (store.replayTime != null) {
    if (!(Math.abs(tile.replayTime - store.replayTime) <= MAX_REPLAY_LAG_SECONDS)) return ["loading", "loading…"];
    if (!tile.frame) return ["replay", view.status === "offline" ? view.cause : "nothing recorded"];
    return ["replay", tile.image ? "" : "no picture is kept for this time"];
  }
  const isLate = pendingRequestTime != null && performance.now() - pendingRequestTime > MAX_PICTURE_DELAY_MS;
  if (view.status === "live" && isLate) return ["stale", "pictures arrive late"];
  return [view.status, view.status === "finished" ? "" : view.cause];
}

const hasProblem = (view) => view.status === "stale" || view.status === "offline";

function isShown(view, currentSite) {
  if (store.enlargedCamera != null) return view.camera === store.enlargedCamera;
  const site = store.replayTime == null ? store.siteFilter : currentSite;
  const matchesFilter = view.camera.toLowerCase().includes($("#filter").value.trim().toLowerCase());
  return (!site || view.site === site) && matchesFilter && ($("#problems").ariaPressed !== "true" || hasProblem(view));
}

function renderWall() {
  const views = (store.status?.cameras ?? []).toSorted(
    (a, b) => collator.compare(a.site, b.site) || collator.compare(a.camera, b.camera),
  );
  const names = new Set(views.map((view) => view.camera));
  for (const [name, tile] of tiles) {
    if (names.has(name)) continue;
    visibilityObserver.unobserve(tile.canvas);
    sizeObserver.unobserve(tile.canvas);
    tiles.delete(name);
  }
  if (!names.has(store.enlargedCamera)) store.enlargedCamera = null;
  renderToolbar(views);
  const currentSite = getCurrentSite();
  syncChildren(
    $("#cameras"),
    views,
    (view) => view.camera,
    createTile,
    (figure, view) => {
      const tile = Object.assign(tiles.get(view.camera), { site: view.site });
      const [status, cause] = assessTile(tile, view);
      const trackCount = status === "replay" ? (tile.frame?.tracks.length ?? 0) : view.track_count;
      figure.dataset.status = status;
      figure.hidden = !isShown(view, currentSite);
      setText(tile.summary, status === "live" || status === "replay" ? `${trackCount} tracked` : status);
      setText(tile.cause, cause);
    },
  );
  layOutTiles();
}

function renderToolbar(views) {
  const sites = listSites();
  const createOption = (site) => createElement("option", { value: site }, site || "All sites");
  syncChildren($("#site"), ["", ...sites], (site) => site, createOption);
  $("#site").hidden = sites.length < 2;
  const problemCount = views.filter(hasProblem).length;
  setText($("#problems"), `${problemCount} with problems`);
  $("#problems").hidden = !problemCount && $("#problems").ariaPressed !== "true";
  $("#show-all").hidden = store.enlargedCamera == null;
  $("#filter").hidden = store.enlargedCamera != null;
  $("#cameras").classList.toggle("enlarged", store.enlargedCamera != null);
  $("#levels").hidden = store.replayTime != null;
  markPressed($("#levels"), "level", store.level);
}

// Chooses the column count that gives the largest pictures without scrolling, unless they would be too small.
function layOutTiles() {
  const wall = $("#cameras");
  const shownTiles = [...tiles.values()].filter((tile) => !tile.figure.hidden);
  const frame = shownTiles.find((tile) => tile.frame)?.frame ?? { width: 16, height: 9 };
  const width = wall.offsetWidth - WALL_PADDING + GAP;
  const maxColumnCount = Math.max(1, Math.min(shownTiles.length, Math.floor(width / (MIN_TILE_WIDTH + GAP))));
  const layouts = Array.from({ length: maxColumnCount }, (_, index) => {
    const columnCount = index + 1;
    const fullHeight = ((width / columnCount - GAP) * frame.height) / frame.width + CAPTION_HEIGHT;
    const fittingHeight = (wall.offsetHeight - GAP) / Math.ceil(shownTiles.length / columnCount) - GAP;
    return { columnCount, fullHeight, rowHeight: Math.min(fullHeight, fittingHeight) };
  });
  let best = layouts.reduce((a, b) => (b.rowHeight > a.rowHeight ? b : a));
  const pictureWidth = ((best.rowHeight - CAPTION_HEIGHT) * frame.width) / frame.height;
  const isTooSmall = pictureWidth < (maxColumnCount === 1 ? 0.8 * width : 0.85 * MIN_TILE_WIDTH);
  if (isTooSmall && shownTiles.length > 1) best = { ...layouts.at(-1), rowHeight: layouts.at(-1).fullHeight };
  wall.style.setProperty("--columns", best.columnCount);
  wall.style.setProperty("--row-height", `${Math.floor(best.rowHeight)}px`);
}

function getRequestedSide({ width, height }) {
  const side = Math.max(width, height) * Math.min(devicePixelRatio, 2);
  return Math.min(MAX_SIDE, Math.max(1, Math.ceil(side / SIDE_STEP)) * SIDE_STEP);
}

async function decodePicture(jpeg) {
  const image = jpeg && createImage(jpeg);
  return image?.decode().then(
    () => image,
    () => null,
  );
}

async function refreshFrames() {
  const { replayTime, level } = store;
  const getReplayKey = (tile) => `${replayTime}/${getRequestedSide(tile)}`;
  const requested = [...tiles.values()]
    .filter((tile) => tile.isVisible && !(replayTime != null && tile.key === getReplayKey(tile)))
    .slice(0, MAX_REQUESTED_CAMERA_COUNT);
  if (!requested.length || $("#setup").open) {
    pendingRequestTime = null;
    return;
  }
  const cameras = requested.map((tile) => ({
    camera: tile.name,
    max_side: getRequestedSide(tile),
    known_key: tile.key,
  }));
  const replayKeys = requested.map(getReplayKey);
  pendingRequestTime ??= performance.now();
  const frames = await (replayTime == null
    ? fetchApi("frames", { body: { cameras, level } })
    : fetchApi("replay", { body: { cameras, time: replayTime } }));
  pendingRequestTime = null;
  const images = await Promise.all(frames.map((frame) => decodePicture(frame.jpeg)));
  requested.forEach((tile, tileIndex) => {
    const index = frames.findIndex((frame) => frame.camera === tile.name);
    if (index < 0 && replayTime == null) return;
    const frame = frames[index];
    Object.assign(tile, { frame, image: images[index], level: replayTime == null ? level : 2 });
    tile.replayTime = replayTime ?? undefined;
    tile.key = replayTime == null ? frame.key : replayKeys[tileIndex];
    Object.assign(tile.canvas.dataset, { level: tile.level, time: frame?.time, hasPicture: Boolean(tile.image) });
    redrawTile(tile);
  });
  renderRoster([...tiles.values()].filter((tile) => !tile.figure.hidden && tile.isVisible && tile.frame));
}

function redrawTile(tile) {
  drawTile(tile);
  tile.figure.classList.toggle(
    "sees-selection",
    Boolean(tile.frame?.tracks.some((track) => isTrackSelected(tile, track))),
  );
}

// Moves the focus to the tile that lies a number of columns and rows away.
export function moveFocus(columnStep, rowStep) {
  const buttons = [...$("#cameras").querySelectorAll("figure:not([hidden]) .name")];
  const index = buttons.indexOf(document.activeElement);
  const columnCount = Number($("#cameras").style.getPropertyValue("--columns"));
  buttons[index < 0 ? 0 : index + columnStep + rowStep * columnCount]?.focus();
}

subscribe(["status", "connection", "level", "siteFilter", "enlargedCamera"], renderWall);
subscribe(["selection"], () => {
  for (const tile of tiles.values()) if (tile.frame) redrawTile(tile);
});
new ResizeObserver(layOutTiles).observe($("#cameras"));
$("#filter").oninput = renderWall;
$("#site").onchange = () => updateStore({ siteFilter: $("#site").value, enlargedCamera: null, selection: null });
$("#show-all").onclick = () => updateStore({ enlargedCamera: null });
$("#problems").onclick = () => {
  $("#problems").ariaPressed = $("#problems").ariaPressed !== "true";
  renderWall();
};
for (const button of $("#levels").children) button.onclick = () => updateStore({ level: Number(button.dataset.level) });
startPolling(refreshFrames, 1000 / 15);
