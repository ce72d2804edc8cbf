// The HTTP client for the service, and the observer name that it sends.

const OBSERVER_STORAGE_KEY = "vsfg-observer";

export const getObserverName = () => localStorage.getItem(OBSERVER_STORAGE_KEY) ?? "";
export const setObserverName = (name) => localStorage.setItem(OBSERVER_STORAGE_KEY, name);

export const getCropUrl = (cropId) => `/media/crops/${encodeURIComponent(cropId)}`;
export const getFrameUrl = (pictureId, frameMs = 0, size = 1280) =>
  `/media/frames/${encodeURIComponent(pictureId)}?frame_ms=${frameMs ?? 0}&size=${size}`;

/**
 * Send a GET, or a POST if there is a `body`, which is sent as JSON unless it is FormData. `options` go to fetch.
 * On failure, throw an Error with the response's `detail` as its message, and its `status`.
 */
export async function sendRequest(url, body, options = {}) {
  const headers = { "X-Observer": encodeURIComponent(getObserverName()) };
  if (body !== undefined && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(url, { method: body === undefined ? "GET" : "POST", headers, body, ...options }).catch(
    (error) => {
      throw error.name === "AbortError" ? error : new Error("The service does not answer. Is `vsfg serve` running?");
    },
  );
  if (response.ok) return response;
  if (response.status === 401) location.reload();
  const { detail } = await response.json().catch(() => ({}));
  const message = detail ?? `The service failed with status ${response.status}. Its terminal says why.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** Call `sendRequest` and return the parsed JSON, or null for a 204. */
export async function fetchJson(url, body, options) {
  const response = await sendRequest(url, body, options);
  return response.status === 204 ? null : response.json();
}
