// Drawing a frame, its regions and its tracks on a canvas.
import { getIdColour } from "./dom.js";
import { formatTotals } from "./format.js";
import { reserveRectangle } from "./labels.js";
import { createPersonLabeller, isPersonSelected, store } from "./store.js";

const REGION_COLOURS = { line: "#ffc24b", zone: "#3fcf8e" };
const LABEL_ROW_OFFSETS = [0, -1, 1, -2, 2, 3]; // tried in turn, in label heights

function createPath(points) {
  const path = new Path2D();
  for (const [x, y] of points) path.lineTo(x, y);
  return path;
}

export function isTrackSelected(tile, track) {
  const { camera, track_id, level } = store.selection ?? {};
  return (
    (camera === tile.name && track_id === track.id && level === tile.level) ||
    isPersonSelected(tile.site, track.global_id)
  );
}

export function drawTile(tile) {
  const { canvas, frame, image } = tile;
  canvas.width = tile.width * devicePixelRatio;
  canvas.height = tile.height * devicePixelRatio;
  if (!frame) return;
  const scale = Math.min(canvas.width / frame.width, canvas.height / frame.height);
  const context = canvas.getContext("2d");
  context.setTransform(
    scale,
    0,
    0,
    scale,
    (canvas.width - scale * frame.width) / 2,
    (canvas.height - scale * frame.height) / 2,
  );
  context.fillStyle = "#232a35";
  if (image) context.drawImage(image, 0, 0, frame.width, frame.height);
  else context.fillRect(0, 0, frame.width, frame.height);
  // `pixel` is the size of one CSS pixel in the frame's pixels.
  const pixel = devicePixelRatio / scale;
  const fontSize = (tile.width < 340 ? 9 : 11) * pixel;
  const pen = { context, pixel, labelHeight: fontSize + 4 * pixel, frame, occupied: [] };
  context.font = `600 ${fontSize}px system-ui, sans-serif`;
  const getLabel = createPersonLabeller();
  const regionLabels = frame.regions.map((region) => drawRegion(pen, region));
  const trackLabels = frame.tracks.map((track) => {
    const name = track.global_id && tile.level === 2 ? getLabel(tile.site, track.global_id) : `#${track.id}`;
    const text = `${name}${track.is_appearance_match ? "?" : ""}${track.is_corrected ? " ↺" : ""}`;
    const colour = getIdColour((tile.level === 2 && track.global_id) || track.id);
    const isSelected = isTrackSelected(tile, track);
    drawTrack(pen, track, colour, isSelected);
    return { text, xs: [track.box[0], track.box[2]], bottom: track.box[1], colour: isSelected ? "#fff" : colour };
  });
  for (const label of [...trackLabels, ...regionLabels]) drawLabel(pen, label); // last, so that no box crosses one
}

// `xs` are the left and right ends of the edge on which the label stands.
function drawLabel({ context, pixel, labelHeight: height, frame, occupied }, { text, xs, bottom, colour }) {
  const width = context.measureText(text).width + 7 * pixel;
  const lefts = [xs[0] - pixel, xs[1] + pixel - width].map((left) => Math.max(0, Math.min(left, frame.width - width)));
  const candidates = LABEL_ROW_OFFSETS.map((offset) => Math.max(0, bottom - height) + offset * 1.01 * height)
    .filter((top) => top >= 0)
    .flatMap((top) => lefts.map((left) => ({ left, top, width, height })));
  const { left, top } = reserveRectangle(occupied, candidates) ?? candidates[0];
  context.fillStyle = colour;
  context.fillRect(left, top, width, height);
  context.fillStyle = "#06121f";
  context.fillText(text, left + 3.5 * pixel, top + height - 3.5 * pixel);
}

// Returns its label.
function drawRegion(pen, region) {
  const { context, pixel, frame } = pen;
  const colour = REGION_COLOURS[region.kind];
  const points = region.points.map(([x, y]) => [x * frame.width, y * frame.height]);
  const path = createPath(points);
  path.closePath();
  Object.assign(context, { strokeStyle: colour, fillStyle: colour, lineWidth: 2 * pixel, globalAlpha: 0.12 });
  context.fill(path);
  context.globalAlpha = 1;
  context.stroke(path);
  const [x, bottom] = points.reduce((lowest, point) => (point[1] > lowest[1] ? point : lowest));
  return { text: [region.name, ...formatTotals(region)].join("  "), xs: [x, x], bottom, colour };
}

function drawTrack({ context, pixel }, track, colour, isSelected) {
  const [left, top, right, bottom] = track.box;
  Object.assign(context, { strokeStyle: colour, fillStyle: colour, lineWidth: 1.6 * pixel, globalAlpha: 0.55 });
  context.stroke(createPath(track.trail));
  for (const contour of track.mask_contours) context.fill(createPath(contour));
  context.globalAlpha = 1;
  context.setLineDash(track.origin === "filled" ? [4 * pixel, 3 * pixel] : []);
  context.strokeRect(left, top, right - left, bottom - top);
  context.setLineDash([]);
  if (isSelected) {
    Object.assign(context, { strokeStyle: "#fff", lineWidth: 2.5 * pixel });
    context.strokeRect(left - 2 * pixel, top - 2 * pixel, right - left + 4 * pixel, bottom - top + 4 * pixel);
  }
}

// The track at a click: the smallest box that holds it, or else the nearest within reach of a finger.
export function findTrackAt({ canvas, frame }, event) {
  if (!frame) return undefined;
  const bounds = canvas.getBoundingClientRect();
  const canvasPoint = new DOMPoint(
    (event.clientX - bounds.left) * devicePixelRatio,
    (event.clientY - bounds.top) * devicePixelRatio,
  );
  const { x, y } = canvas.getContext("2d").getTransform().inverse().transformPoint(canvasPoint);
  const getDistance = ({ box }) => Math.hypot(Math.max(box[0] - x, 0, x - box[2]), Math.max(box[1] - y, 0, y - box[3]));
  const getArea = ({ box }) => (box[2] - box[0]) * (box[3] - box[1]);
  const candidates = frame.tracks.filter((track) => getDistance(track) < frame.width / 30);
  return candidates.sort((a, b) => getDistance(a) - getDistance(b) || getArea(a) - getArea(b))[0];
}
