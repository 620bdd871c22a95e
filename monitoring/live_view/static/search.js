// Search by an uploaded photo, or by the selected person's crop.
import { fetchApi } from "./api.js";
import { $, createElement, createImage } from "./dom.js";
import { formatTime } from "./format.js";
import { createPersonLabeller, selectPerson, store, updateStore } from "./store.js";

const MAX_UPLOAD_BYTES = 16 << 20;
const SEARCH_TIMEOUT_MS = 600_000; // the first search may load models
const MAX_CROP_COUNT = 3;
let searchCount = 0;

function createMatch({ site, global_id, score, segments, jpegs }) {
  const label = createPersonLabeller()(site, global_id);
  const cameras = [...new Set(segments.map(({ camera }) => camera))];
  const lines = [`first seen at ${formatTime(segments[0].start_time)} · score ${score.toFixed(1)}`, cameras.join(", ")];
  const text = createElement(
    "div",
    {},
    createElement("b", {}, label),
    ...lines.map((line) => createElement("span", { className: "muted" }, line)),
  );
  const crops = jpegs.slice(0, MAX_CROP_COUNT).map((jpeg) => createImage(jpeg, label));
  return createElement(
    "li",
    {},
    createElement("button", { className: "card", onclick: () => selectPerson({ site, global_id }) }, text, ...crops),
  );
}

async function searchPeople(query, photo) {
  const searchNumber = ++searchCount;
  updateStore({ tab: "search" });
  $("#matches").replaceChildren();
  $("#search-status").textContent = "Searching…";
  let matches = [];
  let status = `The photo exceeds the limit of ${MAX_UPLOAD_BYTES >> 20} MB.`;
  try {
    if (!(photo?.size > MAX_UPLOAD_BYTES)) {
      matches = await fetchApi("search", { query, body: photo, method: "POST", timeoutMs: SEARCH_TIMEOUT_MS });
      status = matches.length
        ? "Likeliest first, by clothing. Someone always comes first, so check the crops."
        : "Nobody was found.";
    }
  } catch (error) {
    status = error.message;
  }
  if (searchNumber !== searchCount) return;
  $("#search-status").textContent = status;
  $("#matches").replaceChildren(...matches.map(createMatch));
}

$("#photo").onchange = ({ target }) => {
  if (target.files.length) searchPeople({ site: store.siteFilter || null }, target.files[0]);
};
$("#similar").onclick = () => searchPeople(store.selection);
