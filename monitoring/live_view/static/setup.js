// Drawing a camera's lines, regions and calibration points. The server validates them, and writes the site-file text.
import { fetchApi } from "./api.js";
import { $, createElement, createSvg, markPressed } from "./dom.js";

const TOOLS = {
  lines: { title: "Line", hint: "Click its two ends, on the floor. Crossings are counted by direction." },
  zones: { title: "Zone", hint: "Click its corners, on the floor. Visits and occupancy are counted." },
  ignore: { title: "Ignore", hint: "Click its corners. Detections centred there are dropped." },
  privacy: { title: "Privacy", hint: "Click its corners. It is masked before a frame leaves the producer." },
  points: { title: "Point", hint: "Click four or more spots on the floor, and enter each one's ground position." },
};
const MIN_CALIBRATION_POINT_COUNT = 4;
const PICTURE_MAX_SIDE = 1280;
const svg = $("#drawing");

// Of the open dialog. A shape is { tool, points, name, ground }, with points in fractions of the frame. A calibration
// point is in pixels, as in the site file.
let editor = null;

function parseShapes({ lines, zones, ignore, privacy, points }) {
  const parseNamed = (tool, regions) =>
    Object.entries(regions).map(([name, corners]) => ({ tool, name, points: corners }));
  return [
    ...parseNamed("lines", lines),
    ...parseNamed("zones", zones),
    ...ignore.map((corners) => ({ tool: "ignore", points: corners })),
    ...privacy.map((corners) => ({ tool: "privacy", points: corners })),
    ...points.map(([x, y, ...ground]) => ({ tool: "points", points: [[x, y]], ground })),
  ];
}

const selectShapes = (tool) => editor.shapes.filter((shape) => shape.tool === tool);

// Returns the body for api/setup, and what keeps it from being complete.
function createKeys() {
  const keys = {};
  let problem = "";
  for (const tool of ["lines", "zones"]) {
    keys[tool] = Object.fromEntries(selectShapes(tool).map(({ name, points }) => [name, points]));
    if (Object.keys(keys[tool]).length < selectShapes(tool).length) problem = `Two ${tool} have the same name.`;
  }
  for (const tool of ["ignore", "privacy"]) keys[tool] = selectShapes(tool).map(({ points }) => points);
  const rows = selectShapes("points").map(({ points, ground }) => [...points[0], ...ground]);
  const isComplete = rows.length >= MIN_CALIBRATION_POINT_COUNT && rows.flat().every(Number.isFinite);
  if (isComplete || !rows.length) keys.points = rows;
  else problem = "A calibration needs at least four points, each with its ground position.";
  return [keys, problem];
}

function showStatus(text, isError = false) {
  Object.assign($("#setup-status"), { textContent: text, className: isError ? "error" : "" });
}

async function refreshPreview() {
  const [keys, problem] = createKeys();
  const request = {};
  editor.latestRequest = request;
  $("#save").disabled = true;
  drawShapes();
  const preview = await fetchApi("setup/preview", { query: { camera: editor.camera }, body: keys }).catch((error) => ({
    error,
  }));
  if (editor.latestRequest !== request) return;
  const error = preview.error?.message ?? problem;
  editor.grid = preview.grid ?? [];
  $("#site-text").value = preview.text ?? "";
  $("#save").disabled = Boolean(error);
  showStatus(
    error || (editor.grid.length ? `The grid's spacing is ${preview.grid_spacing} on the ground.` : ""),
    Boolean(error),
  );
  drawShapes();
}

function drawShapes() {
  const { width, height, jpeg } = editor.frame;
  const unit = width / (svg.clientWidth || width); // one CSS pixel
  const drawShape = (shape) => {
    const points = shape.tool === "points" ? shape.points : shape.points.map(([x, y]) => [x * width, y * height]);
    const label = shape.tool === "points" ? String(selectShapes("points").indexOf(shape) + 1) : (shape.name ?? "");
    return createSvg(
      "g",
      { class: shape.tool },
      createSvg("polygon", { class: "shape", points: points.join(" ") }),
      ...points.map(([cx, cy]) => createSvg("circle", { class: "shape", cx, cy, r: 4 * unit })),
      createSvg("text", { x: points[0][0] + 8 * unit, y: points[0][1] - 8 * unit, "font-size": 13 * unit }, label),
    );
  };
  const draft = editor.draft.length ? [{ tool: editor.tool, points: editor.draft }] : [];
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  editor.picture ??= createSvg("image", {
    width,
    height,
    preserveAspectRatio: "none",
    href: jpeg ? `data:image/jpeg;base64,${jpeg}` : "",
  });
  const grid = createSvg("path", { class: "grid", d: editor.grid.map(([start, end]) => `M${start}L${end}`).join("") });
  svg.replaceChildren(editor.picture, grid, ...[...editor.shapes, ...draft].map(drawShape));
  $("#finish-shape").disabled = editor.draft.length < 3;
}

function createShapeRow(shape) {
  const createInput = (properties, apply) => {
    const oninput = ({ target }) => {
      apply(target);
      refreshPreview();
    };
    return createElement("input", { ...properties, oninput });
  };
  const inputs = (shape.ground ?? []).map((value, axis) => {
    const name = `ground ${"xy"[axis]}`;
    const properties = {
      type: "number",
      step: "any",
      placeholder: name,
      ariaLabel: name,
      value: Number.isFinite(value) ? value : "",
    };
    return createInput(properties, (input) => shape.ground.splice(axis, 1, input.valueAsNumber));
  });
  if (shape.name != null)
    inputs.push(
      createInput({ ariaLabel: "Name", value: shape.name }, (input) => Object.assign(shape, { name: input.value })),
    );
  const title = `${TOOLS[shape.tool].title}${shape.ground ? ` ${selectShapes("points").indexOf(shape) + 1}` : ""}`;
  const onclick = () => setShapes(editor.shapes.filter((other) => other !== shape));
  return createElement(
    "li",
    { className: shape.tool },
    createElement("b", {}, title),
    ...inputs,
    createElement("button", { ariaLabel: "Delete", onclick }, "×"),
  );
}

function setShapes(shapes) {
  Object.assign(editor, { shapes, draft: [] });
  $("#shapes").replaceChildren(...shapes.map(createShapeRow));
  refreshPreview();
}

function finishShape() {
  const shape = { tool: editor.tool, points: editor.draft };
  if (shape.tool === "lines" || shape.tool === "zones") {
    const names = new Set(editor.shapes.map(({ name }) => name));
    for (let number = 1; shape.name == null || names.has(shape.name); number++)
      shape.name = `${TOOLS[shape.tool].title.toLowerCase()}-${number}`;
  }
  setShapes([...editor.shapes, shape]);
}

function addPoint(event) {
  if (!editor.frame) return;
  const { width, height } = editor.frame;
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  const point = [x / width, y / height].map((fraction) => Number(Math.min(1, Math.max(0, fraction)).toFixed(3)));
  if (editor.tool === "points") {
    setShapes([
      ...editor.shapes,
      { tool: "points", points: [[Math.round(x), Math.round(y)]], ground: [Number.NaN, Number.NaN] },
    ]);
    return;
  }
  if (String(editor.draft.at(-1)) !== String(point)) editor.draft.push(point);
  if (editor.tool === "lines" && editor.draft.length === 2) finishShape();
  else drawShapes();
}

function setTool(tool) {
  Object.assign(editor, { tool, draft: [] });
  markPressed($("#tools"), "tool", tool);
  $("#tool-hint").textContent = TOOLS[tool].hint;
  $("#finish-shape").hidden = tool === "lines" || tool === "points";
  if (editor.frame) drawShapes();
}

export async function openSetup(camera) {
  const opened = { camera, shapes: [], grid: [] };
  editor = opened;
  for (const element of [svg, $("#shapes"), $("#setup-hint")]) element.replaceChildren();
  $("#setup h2").textContent = `Set up ${camera}`;
  $("#site-text").value = "";
  $("#save").hidden = true;
  setTool("lines");
  showStatus("Loading…");
  $("#setup").showModal();
  try {
    const body = { cameras: [{ camera, max_side: PICTURE_MAX_SIDE }] };
    const [setup, [frame]] = await Promise.all([
      fetchApi("setup", { query: { camera } }),
      fetchApi("frames", { body }),
    ]);
    if (editor !== opened) return;
    if (!frame) return showStatus("This camera has sent no picture to draw on.", true);
    editor.frame = frame;
    $("#save").hidden = !setup.can_save;
    const target = setup.is_in_site_file
      ? "These keys replace those in the camera's section of the site file."
      : "Put this in a site file, for --config.";
    $("#setup-hint").textContent = setup.can_save
      ? "Saving keeps the file's other keys and its comments."
      : `${target} The page saves only with --config and --allow-edits.`;
    setShapes(parseShapes(setup.keys));
  } catch (error) {
    showStatus(error.message, true);
  }
}

async function saveSetup() {
  editor.latestRequest = null;
  try {
    await fetchApi("setup", { method: "PUT", query: { camera: editor.camera }, body: createKeys()[0] });
    showStatus("Saved. A running camera applies it within seconds.");
  } catch (error) {
    showStatus(error.message, true);
  }
}

svg.onclick = addPoint;
svg.ondblclick = () => $("#finish-shape").click();
$("#finish-shape").onclick = finishShape;
$("#save").onclick = saveSetup;
$("#setup-close").onclick = () => $("#setup").close();
$("#site-text").onfocus = ({ target }) => target.select();
$("#setup").oncancel = (event) => {
  if (!editor.draft.length) return;
  event.preventDefault(); // the first Escape discards only the unfinished shape
  setTool(editor.tool);
};
for (const button of $("#tools").children) button.onclick = () => setTool(button.dataset.tool);
