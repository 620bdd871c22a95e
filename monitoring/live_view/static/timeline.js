// Going to any moment of the history, and playing from there.
import { fetchApi, startPolling } from "./api.js";
import { $, drawBars, setText } from "./dom.js";
import { formatTime, isUtcTime } from "./format.js";
import { getCurrentSite, store, subscribe, updateStore } from "./store.js";

const TICK_MS = 80;
let timeline = null; // the last answer of api/timeline, with its site
let bars = null; // the last answer that had `people`, with its query's key and its time
let lastTickTime = null; // null unless playing

function setPlaying(isPlaying) {
  lastTickTime = isPlaying ? performance.now() : null;
  Object.assign($("#play"), { textContent: isPlaying ? "❚❚" : "▶", ariaLabel: isPlaying ? "Pause" : "Play" });
}

function seek(time) {
  if (timeline && Number.isFinite(time))
    updateStore({ replayTime: Math.min(timeline.last_time, Math.max(timeline.first_time, time)) });
}

export function replayFrom(time) {
  seek(time);
  setPlaying(store.replayTime != null);
}

export function stepTime(seconds) {
  seek((store.replayTime ?? timeline?.last_time) + seconds);
}

export function togglePlayback() {
  if (lastTickTime != null) setPlaying(false);
  else if (timeline)
    replayFrom((store.replayTime ?? Infinity) < timeline.last_time ? store.replayTime : timeline.start_time);
}

export function returnToLive() {
  setPlaying(false);
  if (!$("#go-live").hidden) updateStore({ replayTime: null });
}

// The range on the screen, as filters of api/history.
export function getTimelineRange() {
  if (!timeline) return {};
  return {
    start_time: timeline.start_time,
    end_time: timeline.end_time < timeline.last_time ? timeline.end_time : null,
  };
}

function advancePlayback() {
  if (lastTickTime == null || !timeline) return;
  const now = performance.now();
  seek(store.replayTime + (now - lastTickTime) / 1000);
  lastTickTime = now;
  if (store.replayTime >= timeline.last_time && $("#go-live").hidden) setPlaying(false);
}

function formatLocalTime(seconds) {
  const date = new Date(seconds * 1000);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

function renderPosition() {
  if (!timeline) return;
  const time = store.replayTime ?? timeline.end_time;
  Object.assign($("#position"), { min: timeline.start_time, max: timeline.end_time, value: time });
  $("#go-live").ariaPressed = store.replayTime == null;
  if (document.activeElement === $("#time")) return;
  if (isUtcTime(time)) Object.assign($("#time"), { type: "datetime-local", step: 1, value: formatLocalTime(time) });
  else Object.assign($("#time"), { type: "number", step: "any", title: "Seconds", value: time.toFixed(1) });
}

// The bars cost a query over the whole span, so they are requested again only when one of them may have changed.
function areBarsOutdated(key) {
  if (!timeline || bars?.key !== key) return true;
  const barSeconds = (bars.end_time - bars.start_time) / bars.people.length;
  return Math.max(timeline.end_time - bars.end_time, (performance.now() - bars.time) / 1000) > barSeconds;
}

async function refreshTimeline() {
  const site = getCurrentSite();
  if (!site || !store.status.has_history) return;
  const isFinished =
    store.status.is_finished || store.status.cameras.every((view) => view.site !== site || view.status === "finished");
  const spanSeconds = Number($("#span").value);
  let endTime = null; // the window follows the present, unless the replay is outside it
  if (timeline?.site === site && store.replayTime != null && store.replayTime < timeline.last_time - spanSeconds) {
    const isInWindow =
      timeline.start_time <= store.replayTime &&
      store.replayTime <= timeline.end_time &&
      timeline.spanSeconds === spanSeconds;
    endTime = isInWindow ? timeline.end_time : store.replayTime + spanSeconds / 2;
  }
  const query = { site, span_seconds: spanSeconds, end_time: endTime };
  const key = JSON.stringify([query, isFinished]);
  const result = await fetchApi("timeline", { query: { ...query, people: areBarsOutdated(key) } });
  if (timeline && timeline.site !== site) {
    setPlaying(false);
    updateStore({ replayTime: null }); // each site has its own clock
  }
  timeline = result.first_time == null ? null : { ...result, site, spanSeconds };
  $("#timeline").hidden = !timeline;
  $("#timeline").dataset.site = site;
  $("#go-live").hidden = isFinished;
  if (!timeline) return updateStore({ replayTime: null });
  $("#span").hidden = timeline.last_time - timeline.first_time < Number($("#span").options[0].value);
  if (result.people.length) {
    bars = { ...result, key, time: performance.now() };
    drawBars($("#activity"), [bars.people], ["#6aa9ff"]);
  }
  setText($("#range-start"), formatTime(timeline.start_time));
  setText($("#range-end"), formatTime(timeline.end_time));
  if (store.replayTime != null) seek(store.replayTime);
  else if (isFinished) seek(timeline.end_time);
  renderPosition();
}

const refreshNow = startPolling(refreshTimeline, 2000);
subscribe(["replayTime"], renderPosition);
subscribe(["siteFilter", "enlargedCamera", "connection"], refreshNow);
setInterval(advancePlayback, TICK_MS);
$("#span").onchange = refreshNow;
$("#play").onclick = togglePlayback;
$("#go-live").onclick = returnToLive;
$("#position").oninput = () => seek($("#position").valueAsNumber);
$("#time").onchange = ({ target }) => {
  setPlaying(false);
  seek(target.type === "number" ? target.valueAsNumber : new Date(target.value) / 1000);
  refreshNow();
};
