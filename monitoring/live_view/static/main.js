// The tabs and the keyboard. Each other module starts its own part of the page.
import "./counts.js";
import "./map.js";
import "./search.js";
import "./status.js";
import { $, markPressed } from "./dom.js";
import { selectPerson, store, subscribe, updateStore } from "./store.js";
import { moveFocus } from "./tiles.js";
import { returnToLive, stepTime, togglePlayback } from "./timeline.js";

const phoneQuery = matchMedia("(max-width: 760px)"); // as in page.css

function renderTabs() {
  const panel = store.tab === "cameras" && !phoneQuery.matches ? "people" : store.tab;
  document.body.dataset.tab = store.tab;
  markPressed($("#tabs"), "tab", panel);
  $('#tabs [data-tab="people"]').textContent = phoneQuery.matches ? "Map" : "People";
  for (const name of ["people", "counts", "search"]) $(`#${name}-panel`).hidden = name !== panel;
}

function closeInnermost() {
  if (store.selection) selectPerson(null);
  else if (store.enlargedCamera != null) updateStore({ enlargedCamera: null });
  else returnToLive();
}

function focusFilter() {
  updateStore({ tab: "cameras", enlargedCamera: null });
  $("#filter").focus();
}

const KEY_ACTIONS = {
  Escape: closeInnermost,
  "/": focusFilter,
  ArrowLeft: () => moveFocus(-1, 0),
  ArrowRight: () => moveFocus(1, 0),
  ArrowUp: () => moveFocus(0, -1),
  ArrowDown: () => moveFocus(0, 1),
  1: () => updateStore({ level: 1 }),
  2: () => updateStore({ level: 2 }),
  j: () => stepTime(-5),
  k: togglePlayback,
  l: () => stepTime(5),
};

document.onkeydown = (event) => {
  if ($("#setup").open || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === $("#filter") && event.key === "Enter") {
    event.preventDefault();
    $("#cameras figure:not([hidden]) .name")?.click();
  } else if (event.target.matches("input, select")) {
    if (event.key === "Escape" && event.target !== $("#filter")) closeInnermost();
  } else if (Object.hasOwn(KEY_ACTIONS, event.key)) {
    event.preventDefault();
    KEY_ACTIONS[event.key]();
  }
};
for (const button of $("#tabs").children) button.onclick = () => updateStore({ tab: button.dataset.tab });
phoneQuery.onchange = renderTabs;
subscribe(["tab"], renderTabs);
renderTabs();
