// The ground plane from above: coverage, zones, each person once, and the selected person's path.
import { fetchApi, startPolling } from "./api.js";
import { $, createSvg, getIdColour, setText, syncChildren } from "./dom.js";
import { formatTotals } from "./format.js";
import { reserveRectangle } from "./labels.js";
import { renderRoster } from "./person.js";
import { getCurrentSite, isPersonSelected, listSites, selectPerson, store, subscribe, updateStore } from "./store.js";

const MARGIN = 34; // CSS pixels
const MIN_GRID_SPACING = 24; // CSS pixels
const MAX_LABELLED_CAMERA_COUNT = 16;
const MAX_PATH_GAP_SECONDS = 3;
const COVERAGE_REFRESH_INTERVAL_MS = 10_000; // only a new calibration changes them
const CHARACTER_WIDTH = 7; // CSS pixels, as are the next two
const LABEL_HEIGHT = 12;
const MARKER_RADIUS = 8;
const CAMERA_ICON = "M-8-5H3v3l6-3V5L3 2v3H-8z"; // it looks along x

const svg = $("#map");
const layers = Object.fromEntries(
  ["grid", "coverages", "zones", "path", "cameras", "people"].map((name) => [name, createSvg("g")]),
);
svg.append(...Object.values(layers));
let view = null; // the last answer of api/map
let extent = null; // on the ground; it only grows, so that the map does not move with the people
let viewport = { zoom: 1, x: 0, y: 0 };
let requestedKey = "";
let coverageState = null; // { key, time, cameras } of the last request that included the coverages

const averagePoints = (points) =>
  [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);

function extendExtent(points) {
  for (const [x, y] of points) {
    const [left, top, right, bottom] = extent ?? [x, y, x, y];
    extent = [Math.min(left, x), Math.min(top, y), Math.max(right, x), Math.max(bottom, y)];
  }
}

function createProjection({ width, height }) {
  const [left, top, right, bottom] = extent;
  const scale =
    viewport.zoom * Math.min((width - 2 * MARGIN) / (right - left || 1), (height - 2 * MARGIN) / (bottom - top || 1));
  const project = ([x, y]) => [
    width / 2 + viewport.x + scale * (x - (left + right) / 2),
    height / 2 + viewport.y + scale * (y - (top + bottom) / 2) * (view.is_y_up ? -1 : 1),
  ];
  return { scale, project };
}

function drawGrid({ width, height }, { scale, project }) {
  const power = 10 ** Math.floor(Math.log10(MIN_GRID_SPACING / scale));
  const spacing = power * [1, 2, 5, 10].find((factor) => factor * power * scale >= MIN_GRID_SPACING);
  const step = spacing * scale;
  const [originX, originY] = project([0, 0]);
  let d = "";
  for (let x = originX % step; x < width; x += step) d += `M${x} 0V${height}`;
  for (let y = originY % step; y < height; y += step) d += `M0 ${y}H${width}`;
  const scaleBar = createSvg("path", { class: "scale", d: `M14 ${height - 12}h${step}` });
  const label = createSvg("text", { x: 14 + step / 2, y: height - 17 }, String(Number(spacing.toPrecision(1))));
  layers.grid.replaceChildren(createSvg("path", { class: "grid", d }), scaleBar, label);
}

function createMarker(className, shape, onActivate) {
  const marker = createSvg("g", { class: className, role: "button", tabindex: 0 }, shape, createSvg("text"));
  marker.onclick = onActivate;
  marker.onkeydown = (event) => {
    if (event.key === "Enter") onActivate();
  };
  return marker;
}

function moveMarker(marker, [x, y], label) {
  Object.assign(marker, { centre: [x, y] }).setAttribute("transform", `translate(${x},${y})`);
  setText(marker.lastChild, label);
}

// Puts each label on a free side of its marker, people first. A label with no free side is hidden.
function layOutLabels() {
  const people = [...layers.people.children];
  const markers = [...people.filter((marker) => marker.matches(".selected")), ...people, ...layers.cameras.children];
  const createRectangle = (x, y, width, height) => ({ left: x - width / 2, top: y - height / 2, width, height });
  const occupied = people.map(({ centre }) => createRectangle(...centre, 2 * MARKER_RADIUS, 2 * MARKER_RADIUS));
  for (const { centre, lastChild: label } of new Set(markers)) {
    if (!label.textContent) continue;
    const [x, y] = centre;
    const width = CHARACTER_WIDTH * label.textContent.length;
    const offsetX = MARKER_RADIUS + 2 + width / 2;
    const offsetY = MARKER_RADIUS + 1 + LABEL_HEIGHT / 2;
    const rectangle = reserveRectangle(occupied, [
      createRectangle(x, y - offsetY, width, LABEL_HEIGHT),
      createRectangle(x, y + offsetY, width, LABEL_HEIGHT),
      createRectangle(x + offsetX, y, width, LABEL_HEIGHT),
      createRectangle(x - offsetX, y, width, LABEL_HEIGHT),
    ]);
    label.setAttribute("visibility", rectangle ? "visible" : "hidden");
    if (!rectangle) continue;
    label.setAttribute("x", rectangle.left + width / 2 - x);
    label.setAttribute("y", rectangle.top + LABEL_HEIGHT - 2 - y);
  }
}

function drawCameras(project) {
  const selectedCameras = view.people.find((person) => isPersonSelected(view.site, person.global_id))?.cameras ?? [];
  const isFocused = (camera) => camera === (store.enlargedCamera ?? store.hoveredCamera);
  const faultyCameras = new Set(
    store.status.cameras.filter(({ status }) => status === "offline").map(({ camera }) => camera),
  );
  const getKey = ({ camera }) => camera;
  syncChildren(
    layers.coverages,
    view.coverages,
    getKey,
    () => createSvg("polygon", { class: "coverage" }),
    (element, { camera, polygon }) => {
      element.setAttribute("points", polygon.map(project).join(" "));
      element.classList.toggle("highlighted", isFocused(camera));
    },
  );
  const createCamera = ({ camera }) =>
    createMarker("camera", createSvg("path", { d: CAMERA_ICON }), () =>
      updateStore({ enlargedCamera: camera, tab: "cameras" }),
    );
  syncChildren(layers.cameras, view.coverages, getKey, createCamera, (marker, { camera, position, polygon }) => {
    const isLabelled =
      view.coverages.length <= MAX_LABELLED_CAMERA_COUNT || isFocused(camera) || selectedCameras.includes(camera);
    const [x, y] = project(position);
    const [targetX, targetY] = project(averagePoints(polygon));
    moveMarker(marker, [x, y], isLabelled ? camera : "");
    marker.firstChild.style.rotate = `${Math.atan2(targetY - y, targetX - x)}rad`;
    marker.setAttribute("aria-label", camera);
    marker.classList.toggle("faulty", faultyCameras.has(camera));
  });
}

function drawPeople(project) {
  const { site } = view;
  const createPerson = ({ global_id }) =>
    createMarker("person", createSvg("circle", { r: 7, fill: getIdColour(global_id) }), () =>
      selectPerson({ site, global_id }),
    );
  syncChildren(
    layers.people,
    view.people,
    ({ global_id }) => [site, global_id],
    createPerson,
    (marker, { global_id, x, y }) => {
      moveMarker(marker, project([x, y]), `P${global_id}`);
      marker.classList.toggle("selected", isPersonSelected(site, global_id));
    },
  );
  const path = store.person?.site === site ? store.person.path : [];
  const steps = path.map(
    ([time, x, y], index) =>
      `${index && time - path[index - 1][0] <= MAX_PATH_GAP_SECONDS ? "L" : "M"}${project([x, y])}`,
  );
  layers.path.replaceChildren();
  if (steps.length)
    layers.path.append(
      createSvg("path", { class: "path", d: steps.join(""), stroke: getIdColour(store.person.global_id) }),
    );
}

function drawMap() {
  if (!view) return;
  const isEmpty = !view.coverages.length;
  $("#map-panel").classList.toggle("empty", isEmpty);
  $("#map-hint").hidden = !isEmpty;
  $("#map-zoom").hidden = isEmpty;
  setText($("#map-hint"), "The map needs a calibrated camera. Choose “Set up” on one, or run “trackbus calibrate”.");
  setText($("#map-site"), listSites().length > 1 ? view.site : "");
  const size = svg.getBoundingClientRect();
  if (isEmpty) for (const layer of Object.values(layers)) layer.replaceChildren();
  if (isEmpty || Math.min(size.width, size.height) <= 2 * MARGIN) return;
  extendExtent(
    view.coverages.flatMap(({ position, polygon }) => [position, averagePoints([position, averagePoints(polygon)])]),
  );
  extendExtent(view.people.map(({ x, y }) => [x, y]));
  const projection = createProjection(size);
  drawGrid(size, projection);
  drawCameras(projection.project);
  layers.zones.replaceChildren(
    ...view.zones.flatMap((zone) => {
      const points = zone.points.map(projection.project);
      const position = { x: averagePoints(points)[0], y: Math.max(...points.map(([, y]) => y)) + 13 };
      return [
        createSvg("polygon", { class: "zone", points: points.join(" ") }),
        createSvg("text", position, `${zone.name} · ${formatTotals(zone).at(-1)}`),
      ];
    }),
  );
  drawPeople(projection.project);
  layOutLabels();
}

async function refreshMap() {
  const query = { site: getCurrentSite(), time: store.replayTime };
  const key = JSON.stringify(query);
  if (!query.site || !svg.checkVisibility() || (query.time != null && key === requestedKey)) return;
  const coverageKey = `${query.site}/${store.status.cameras.length}`;
  const hasCoverages =
    view?.coverages.length > 0 &&
    coverageState.key === coverageKey &&
    performance.now() - coverageState.time < COVERAGE_REFRESH_INTERVAL_MS &&
    view.people.every(({ cameras }) => cameras.every((camera) => coverageState.cameras.has(camera)));
  const result = await fetchApi("map", { query: { ...query, coverages: !hasCoverages } });
  if (hasCoverages) result.coverages = view.coverages;
  else {
    const cameras = new Set(result.coverages.map(({ camera }) => camera));
    coverageState = { key: coverageKey, time: performance.now(), cameras };
  }
  if (result.site !== view?.site) {
    extent = null;
    viewport = { zoom: 1, x: 0, y: 0 };
  }
  view = result;
  requestedKey = key;
  drawMap();
  renderRoster(undefined, view);
}

function zoomMap(factor) {
  const zoom = Math.min(2000, Math.max(0.1, viewport.zoom * factor));
  viewport = { zoom, x: (viewport.x * zoom) / viewport.zoom, y: (viewport.y * zoom) / viewport.zoom };
  drawMap();
}

svg.onwheel = (event) => {
  event.preventDefault();
  zoomMap(Math.exp(-event.deltaY / 500));
};
svg.onpointermove = (event) => {
  if (!event.buttons) return;
  viewport.x += event.movementX;
  viewport.y += event.movementY;
  drawMap();
};
for (const button of $("#map-zoom").children) button.onclick = () => zoomMap(Number(button.dataset.factor));
subscribe(["selection", "person", "hoveredCamera", "enlargedCamera"], drawMap);
new ResizeObserver(() => requestAnimationFrame(drawMap)).observe($("#map-panel"));
startPolling(refreshMap, 200);
