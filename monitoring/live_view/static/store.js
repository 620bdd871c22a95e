// The state that the page's parts share.
export const store = {
  status: null, // the last answer of api/status
  connection: "connecting", // or "connected", "disconnected" or "unauthorized"
  level: 2,
  siteFilter: "", // empty for all sites
  enlargedCamera: null,
  hoveredCamera: null,
  selection: null, // { site, global_id }, or { camera, track_id, level } until the track has a global ID
  person: null, // the last answer of api/person
  replayTime: null, // null while live
  tab: "cameras",
};

const listeners = [];

export function updateStore(changes) {
  const changedKeys = Object.keys(changes).filter((key) => store[key] !== changes[key]);
  Object.assign(store, changes);
  for (const [keys, listener] of listeners) if (keys.some((key) => changedKeys.includes(key))) listener();
}

export function subscribe(keys, listener) {
  listeners.push([keys, listener]);
}

export function listSites() {
  return [...new Set(store.status?.cameras.map((view) => view.site))].sort();
}

// The site of the map, the counts and the timeline.
export function getCurrentSite() {
  const enlarged = store.status?.cameras.find((view) => view.camera === store.enlargedCamera);
  return enlarged?.site || store.siteFilter || store.selection?.site || listSites()[0];
}

// Each site numbers its own people.
export function createPersonLabeller() {
  const hasSeveralSites = listSites().length > 1;
  return (site, globalId) => (hasSeveralSites ? `${site}/P${globalId}` : `P${globalId}`);
}

export function isPersonSelected(site, globalId) {
  return globalId != null && store.selection?.global_id === globalId && store.selection.site === site;
}

export function selectPerson(selection) {
  updateStore({ selection, person: null, ...(selection && { tab: "people" }) });
}
