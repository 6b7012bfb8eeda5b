// Every call to the server. A refusal becomes an Error with the server's own words.

const UNREACHABLE = "The server cannot be reached. Is wavo serve still running?";
const MOST_BLOCKS = 200; // of the microphone's, in one message

const dialog = document.querySelector("#unlock");
let key = sessionStorage.getItem("key") ?? "";
let asking = null; // the one question that all refused calls wait for

function askForKey() {
  asking ??= new Promise((resolve, reject) => {
    const field = dialog.querySelector("input");
    dialog.querySelector("p").textContent = key ? "That is not the key, or it has changed." : "";
    dialog.returnValue = field.value = "";
    dialog.onclose = () => {
      asking = null;
      if (!dialog.returnValue) return reject(new Error("The server needs its API key."));
      key = field.value.trim().replace(/[^!-~]/g, "?"); // a header takes nothing else
      sessionStorage.setItem("key", key);
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

async function call(path, options = {}) {
  const sentKey = key;
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(explain);
  if (response.status === 401) {
    if (key === sentKey) await askForKey();
    return call(path, options);
  }
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
  }
  return response;
}

function explain(error) {
  throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
}

function upload(path, file, fields, signal) {
  const body = new FormData();
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values].flat()) body.append(name, value);
  }
  const extension = file.name?.match(/\.\w+$/)?.[0] ?? ""; // telephone audio is known by nothing else
  body.append("file", file, `upload${extension}`);
  return call(path, { method: "POST", body, signal });
}

function fieldsOf({ keyterms = [], ...settings }) {
  return { keywords: keyterms, settings: JSON.stringify(settings) };
}

export async function listModels() {
  return (await call("page/models")).json();
}

// Yields progress and segments, and last what is known of the whole.
export async function* transcribe(file, settings, signal) {
  const response = await upload("page/transcribe", file, fieldsOf(settings), signal);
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

// Resolves with the recording as the server reads it: 16-bit samples at 16 kHz.
export async function decode(file, settings, signal) {
  return (await upload("page/audio", file, fieldsOf(settings), signal)).blob().catch(explain);
}

// Converts a transcript, which is a saved file or an object in the shape of wavo's JSON.
export async function render(transcript, format, signal) {
  const file = transcript instanceof Blob ? transcript : new Blob([JSON.stringify(transcript)]);
  return (await upload("page/render", file, { format }, signal)).blob().catch(explain);
}

// Sends a microphone's audio until it is closed, and resolves with the notices once all that was said has settled.
export function caption(microphone, settings, onEvent) {
  const token = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  const address = new URL("page/listen", location.href.replace(/^http/, "ws"));
  const socket = new WebSocket(address, ["realtime", ...(key ? [`openai-insecure-api-key.${token}`] : [])]);
  const unsent = [];
  let isAnswered = false;
  let problem, notices;

  // One message at a time: a server that falls behind then gets more at once, and so catches up.
  function send() {
    if (!isAnswered || problem || socket.readyState !== WebSocket.OPEN) return;
    if (!unsent.length && !microphone.isClosed) return;
    socket.send(unsent.length ? new Blob(unsent.splice(0, MOST_BLOCKS)) : "stop");
    isAnswered = false;
  }

  microphone.addEventListener("block", ({ data }) => {
    if (socket.readyState !== WebSocket.CLOSED) unsent.push(data);
    send();
  });
  microphone.addEventListener("close", send);
  socket.onopen = () => socket.send(JSON.stringify({ ...settings, rate: microphone.rate }));
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    message.events?.forEach(onEvent);
    problem ??= message.error?.message;
    notices = message.notices;
    isAnswered = !notices;
    send();
  };
  return new Promise((resolve, reject) => {
    socket.onclose = () => {
      if (notices && !problem) resolve(notices);
      else reject(new Error(problem ?? "The server is busy, or cannot be reached."));
    };
  });
}
