// The people in view, and the selected person's tracks across cameras.
import { createUrl, fetchApi, startPolling } from "./api.js";
import { $, createElement, createImage, getIdColour, setText, syncChildren } from "./dom.js";
import { formatTime } from "./format.js";
import {
  createPersonLabeller,
  getCurrentSite,
  listSites,
  selectPerson,
  store,
  subscribe,
  updateStore,
} from "./store.js";
import { replayFrom } from "./timeline.js";

const LINK_TEXTS = { first: "first seen", position: "matched by position", appearance: "matched by appearance alone" };
const rosterSources = { tiles: [], map: null };

// Lists everyone in the visible tiles or on the map. Each caller gives its own part.
export function renderRoster(tiles = rosterSources.tiles, map = rosterSources.map) {
  Object.assign(rosterSources, { tiles, map });
  const people = tiles.flatMap(({ site, frame }) => frame?.tracks.map(({ global_id }) => ({ site, global_id })) ?? []);
  if (map && map.site === getCurrentSite())
    people.push(...map.people.map(({ global_id }) => ({ site: map.site, global_id })));
  const getLabel = createPersonLabeller();
  const byLabel = new Map(
    people.filter((person) => person.global_id).map((person) => [getLabel(person.site, person.global_id), person]),
  );
  const entries = [...byLabel].sort(([, a], [, b]) => a.site.localeCompare(b.site) || a.global_id - b.global_id);
  syncChildren(
    $("#people"),
    entries,
    ([label]) => label,
    ([label, person]) => {
      const button = createElement("button", { onclick: () => selectPerson(person) }, label);
      button.style.borderLeftColor = getIdColour(person.global_id);
      return button;
    },
  );
}

function createSegment({ camera }) {
  const lines = [
    createElement("span", { className: "muted times" }),
    createElement("span", { className: "muted link" }),
  ];
  return createElement(
    "li",
    {},
    createElement("button", {}, createElement("div", {}, createElement("b", {}, camera), ...lines)),
  );
}

function updateSegment(item, { camera, track_id, start_time, end_time, link, confidence, jpegs }) {
  const card = item.firstChild;
  const probability = link === "appearance" && confidence != null ? ` · ${Math.round(100 * confidence)}%` : "";
  card.className = `card ${link}`;
  card.dataset.startTime = start_time;
  card.onclick = () => {
    updateStore({ enlargedCamera: camera });
    if (store.status.has_history) replayFrom(start_time);
    if (!$("#wall").checkVisibility()) updateStore({ tab: "cameras" });
  };
  setText(card.querySelector(".times"), `${formatTime(start_time)} to ${formatTime(end_time)}`);
  setText(card.querySelector(".link"), `${LINK_TEXTS[link]}${probability}`);
  if (card.shownJpegs === jpegs.join()) return;
  card.shownJpegs = jpegs.join();
  for (const image of card.querySelectorAll("img")) image.remove();
  card.append(...jpegs.map((jpeg) => createImage(jpeg, `Track ${track_id} in ${camera}`)));
}

function renderPerson() {
  const { selection, person } = store;
  $("#person").hidden = !selection;
  $("#roster").hidden = Boolean(selection);
  if (!selection) return;
  const { site, global_id } = selection;
  const title = `Person ${global_id}${listSites().length > 1 ? ` at ${site}` : ""}`;
  setText($("#person h2"), global_id ? title : `Track #${selection.track_id}: no global ID yet`);
  for (const element of [$("#similar"), $("#person-csv")]) element.hidden = !(global_id && store.status.has_history);
  $("#person-csv").href = createUrl("history", { kind: "tracks", format: "csv", site, person: global_id });
  syncChildren(
    $("#segments"),
    person?.segments ?? [],
    ({ camera, track_id }) => [camera, track_id],
    createSegment,
    updateSegment,
  );
}

async function refreshPerson() {
  const { selection } = store;
  if (!selection) return;
  const person = await fetchApi("person", { query: selection });
  if (selection !== store.selection) return;
  const { site, global_id } = person;
  const hasNewId = global_id && global_id !== selection.global_id; // by its first assignment, or by a merge
  updateStore({ person, selection: hasNewId ? { site, global_id } : selection });
}

subscribe(["selection", "person"], renderPerson);
subscribe(["selection"], startPolling(refreshPerson, 1500));
$("#close").onclick = () => selectPerson(null);
