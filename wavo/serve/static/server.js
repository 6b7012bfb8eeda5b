// Every call to the server. A refusal becomes an Error with the server's own words.

const UNREACHABLE = "The server cannot be reached. Is wavo serve still running?";

let key = sessionStorage.getItem("key") ?? "";

export function useKey(text) {
  key = text.trim();
  sessionStorage.setItem("key", key);
}

async function call(path, options = {}) {
  const headers = key ? { Authorization: `Bearer ${key.replace(/[^!-~]/g, "?")}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(explain);
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    const error = new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
    throw Object.assign(error, { status: response.status });
  }
  return response;
}

function explain(error) {
  throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
}

function formOf(file, fields) {
  const form = new FormData();
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values].flat()) form.append(name, value);
  }
  form.append("file", file, "upload");
  return form;
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

// Yields progress, segments, and last the duration and the notices.
export async function* transcribe(file, settings, signal) {
  const response = await call("page/transcribe", { method: "POST", body: formOf(file, settings), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(explain);
    if (done) throw new Error(UNREACHABLE);
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const update = JSON.parse(data);
      if (update.error) throw new Error(update.error.message);
      yield update;
    }
  }
}

export async function render(transcript, format) {
  const body = formOf(new Blob([JSON.stringify(transcript)]), { format });
  return (await call("page/render", { method: "POST", body })).blob();
}

export function openSocket() {
  const token = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  const address = new URL("page/listen", location.href.replace(/^http/, "ws"));
  return new WebSocket(address, ["realtime", ...(key ? [`openai-insecure-api-key.${token}`] : [])]);
}
