/** The HTTP client. Every failure becomes an Error with a `code` and a message for the user. */

const UNREACHABLE_MESSAGE = "The server cannot be reached. Check that it is running, and try again.";
const DATA_PREFIX = "data: ";

const createError = (message, code) => Object.assign(new Error(message), { code });

function throwNetworkError(error) {
  throw error.name === "AbortError" ? error : createError(UNREACHABLE_MESSAGE, "unreachable");
}

async function sendRequest(path, { body, headers = {}, signal }) {
  const key = document.querySelector("#key").value.trim();
  if (/[^\x20-\x7e]/.test(key)) throw createError("A key may contain only printable ASCII characters.", "unauthorized");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { ...headers, ...(key && { Authorization: `Bearer ${key}` }) },
    signal,
  }).catch(throwNetworkError);
  if (response.ok) return response;
  const errorBody = await response.clone().json().catch(() => null);
  if (errorBody?.receipt) return response; // A denial, on a host with on_denial = "error".
  if (errorBody?.error?.message) throw createError(errorBody.error.message, errorBody.error.code);
  throw createError(`${UNREACHABLE_MESSAGE} Another service returned ${response.status}.`, "unreachable");
}

/** Sends a GET, or a POST if `options.body` is set, and returns the response, parsed with `options.reviver`. */
export async function fetchJson(path, options) {
  const response = await sendRequest(path, options);
  return response.text().then((text) => JSON.parse(text, options.reviver)).catch(throwNetworkError);
}

/** Passes each event without a receipt to `onEvent`, calls `onKeepAlive` for each comment, and returns the receipt's event. */
export async function fetchStream(path, options, onEvent, onKeepAlive) {
  const response = await sendRequest(path, { ...options, body: { ...options.body, stream: true } });
  if (!response.ok) return response.json();
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  while (true) {
    const { value, done } = await reader.read().catch(throwNetworkError);
    if (done) throw createError("The stream ended before its receipt.", "unreachable");
    const events = (buffer + value).split("\n\n");
    buffer = events.pop();
    for (const event of events) {
      const dataLine = event.split("\n").find((line) => line.startsWith(DATA_PREFIX));
      if (!dataLine) {
        onKeepAlive?.();
        continue;
      }
      const data = JSON.parse(dataLine.slice(DATA_PREFIX.length));
      if (data.receipt) return data;
      if (data.error) throw createError(data.error.message, data.error.code);
      onEvent(data);
    }
  }
}
