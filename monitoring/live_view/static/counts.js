// Totals, their charts, and the CSV download.
import { createUrl, fetchApi, startPolling } from "./api.js";
import { $, createElement, createSvg, drawBars, setText, syncChildren } from "./dom.js";
import { formatTime, formatTotals } from "./format.js";
import { getCurrentSite, store, subscribe } from "./store.js";
import { getTimelineRange } from "./timeline.js";

const COLOURS = { people: ["#6aa9ff"], zone: ["#3fcf8e"], line: ["#ffc24b", "#c9a7ff", "#7ff5ff", "#ff7a6b"] };

function createSeries({ camera, kind, name }) {
  const title = createElement("b", {}, kind === "people" ? "People in view" : `${name} · ${camera ?? "ground"}`);
  const heading = createElement(
    "div",
    { className: "toolbar" },
    title,
    createElement("div", { className: "toolbar totals" }),
  );
  const scale = createElement("span", { className: "muted maximum" });
  const chart = createSvg("svg", { preserveAspectRatio: "none" });
  return createElement("div", { className: "card series" }, heading, scale, chart);
}

function updateSeries(card, series) {
  const occupancy = store.replayTime == null ? series.occupancy : null; // the present one would contradict a replay
  const totals = formatTotals({ ...series, occupancy }).map((text, index) => {
    const element = createElement("span", {}, text);
    element.style.color = COLOURS[series.kind][index] ?? "";
    return element;
  });
  card.querySelector(".totals").replaceChildren(...totals);
  const maxValue = drawBars(card.lastChild, Object.values(series.bins), COLOURS[series.kind]);
  setText(card.querySelector(".maximum"), String(maxValue));
}

function updateDownloadLink() {
  $("#csv").href = createUrl("history", {
    kind: $("#csv-kind").value,
    format: "csv",
    site: getCurrentSite(),
    ...getTimelineRange(),
  });
}

async function refreshCounts() {
  const site = getCurrentSite();
  if (!site || $("#counts-panel").hidden) return;
  $("#export").hidden = !store.status.has_history;
  const { start_time, bin_seconds, series } = await fetchApi("counts", { query: { site } });
  const binText = bin_seconds < 60 ? `${bin_seconds} s` : `${bin_seconds / 60} min`;
  setText($("#counts-range"), `since ${formatTime(start_time)}, a bar for each ${binText}`);
  $("#counts-hint").hidden = series.length > 1;
  syncChildren($("#series"), series, ({ camera, kind, name }) => [camera, kind, name], createSeries, updateSeries);
}

subscribe(["tab", "siteFilter"], startPolling(refreshCounts, 1000));
subscribe(["status"], updateDownloadLink);
$("#csv-kind").onchange = updateDownloadLink;
