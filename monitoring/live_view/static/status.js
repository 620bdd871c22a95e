// The connection, the notice and the stages.
import { fetchApi, startPolling } from "./api.js";
import { $, createElement, setText, syncChildren } from "./dom.js";
import { store, subscribe, updateStore } from "./store.js";

const STATUS_TIMEOUT_MS = 4000;
const MIN_SHOWN_QUEUE_LENGTH = 20;

async function refreshStatus() {
  try {
    updateStore({ status: await fetchApi("status", { timeoutMs: STATUS_TIMEOUT_MS }), connection: "connected" });
  } catch (error) {
    if (error.status === undefined) throw error;
    updateStore({ connection: error.status === 401 ? "unauthorized" : "disconnected" });
  }
}

// Returns the text, and whether it is an error.
function describeStatus({ status, connection }) {
  if (connection === "unauthorized")
    return ["Your token has expired or changed. Open this page again with ?token=YOUR_TOKEN after its address.", true];
  if (connection === "disconnected")
    return ["Disconnected: trackbus has stopped, or does not answer. Trying again…", true];
  if (status.pipeline.is_broker_unreachable) return ["Kafka does not answer, so nothing new arrives.", true];
  if (status.is_finished)
    return [`Finished: every source has ended.${status.has_history ? " Replay it with the timeline." : ""}`, false];
  return [status.cameras.length ? "" : "No camera has sent a frame yet. Start one with “trackbus produce”.", false];
}

function formatDelay(seconds) {
  return seconds < 1 ? `${Math.max(0, Math.round(seconds * 1000))} ms` : `${seconds.toFixed(1)} s`;
}

function updateStage(item, { unit, rate, delay_seconds, queued, fault }) {
  const details = [fault || (rate == null ? "rate unknown" : `${rate < 10 ? rate : Math.round(rate)} ${unit}/s`)];
  if (delay_seconds != null && !fault) details.push(formatDelay(delay_seconds));
  if (queued >= MIN_SHOWN_QUEUE_LENGTH) details.push(`${queued} queued`);
  setText(item.lastChild, details.join(" · "));
  item.classList.toggle("error", Boolean(fault));
  item.classList.toggle("idle", !fault && !rate);
}

subscribe(["status", "connection"], () => {
  const [text, isError] = describeStatus(store);
  setText($("#notice"), text);
  Object.assign($("#notice"), { hidden: !text, className: isError ? "error" : "" });
  document.body.classList.toggle("disconnected", store.connection !== "connected");
  $("#stages").hidden = Boolean(store.status?.is_finished);
  const createStage = ({ name }) => createElement("li", {}, createElement("b", {}, name), createElement("span"));
  syncChildren($("#stages"), store.status?.pipeline.stages ?? [], (stage) => stage.name, createStage, updateStage);
});
startPolling(refreshStatus, 500, { runsWhileHidden: true }); // these requests also keep a finished run alive
