// The client of the API in docs/console.md.
const DEFAULT_TIMEOUT_MS = 15_000;
const RETRY_INTERVAL_MS = 1000;

export class ApiError extends Error {
  // `status` is 0 if the server did not answer.
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function createUrl(path, query = {}) {
  return `api/${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value != null))}`;
}

export async function fetchApi(
  path,
  { query, body, method = body ? "POST" : "GET", timeoutMs = DEFAULT_TIMEOUT_MS } = {},
) {
  let response;
  let result;
  try {
    const content = body instanceof Blob ? body : JSON.stringify(body);
    response = await fetch(createUrl(path, query), { method, body: content, signal: AbortSignal.timeout(timeoutMs) });
    result = await response.json();
  } catch {
    throw new ApiError("trackbus does not answer.", response?.status ?? 0);
  }
  if (!response.ok) throw new ApiError(result.error, response.status);
  return result;
}

// Calls `task` for ever, with at least `intervalMs` between starts, so a slow server only gets fewer requests.
// Returns a function that starts the next call early.
export function startPolling(task, intervalMs, { runsWhileHidden = false } = {}) {
  let wake = () => {};
  let isDue = false;
  async function poll() {
    for (;;) {
      const startTime = performance.now();
      let delayMs = intervalMs;
      isDue = false;
      try {
        if (runsWhileHidden || !document.hidden) await task();
      } catch (error) {
        if (!(error instanceof ApiError)) reportError(error);
        delayMs = Math.max(intervalMs, RETRY_INTERVAL_MS);
      }
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, isDue ? 0 : startTime + delayMs - performance.now());
      });
    }
  }
  setTimeout(poll);
  return () => {
    isDue = true;
    wake();
  };
}
