// Starts a card for each file, and for each use of the microphone.

import { caption } from "./captions.js";
import { Card } from "./card.js";
import { Microphone } from "./microphone.js";
import { listModels, transcribe, useKey } from "./server.js";

const find = (selector) => document.querySelector(selector);
const cards = [];
let models = [];
let uploads = Promise.resolve(); // they take turns: a browser has only a few connections for a server

async function connect(keyWasTyped) {
  try {
    models = await listModels();
    find("#model").replaceChildren(...models.map(({ id }) => new Option(id, id)));
    find("#model-choice").hidden = models.length < 2;
    [find("#unlock").hidden, find("#start").hidden, find("#problem").textContent] = [true, false, ""];
    if (keyWasTyped) find("#choose").focus();
  } catch (error) {
    const needsKey = error.status === 401;
    find("#unlock").hidden = !needsKey;
    find("#problem").textContent = !needsKey ? error.message : keyWasTyped ? "That is not the key." : "";
    find("#key").focus();
  }
}

// A list's bullets, brackets, quotes and last full stop would be written into the transcript with the term.
function keyTerms() {
  const list = find("#terms").value.trim().replace(/^\[(.*)\]$/s, "$1").replace(/([,;]\s[^.]*)\.$/, "$1");
  const items = list.split(/[,;\t\n，；、]/).map((item) => item.trim().replace(/^([-*•]|\d+[.)])\s+|^["“]|["”]$/g, ""));
  return items.map((item) => item.replace(/^['‘`*]+(.*?)['’`*]+$/, "$1")).filter(Boolean);
}

function newCard(name) {
  const { id } = models[find("#model").selectedIndex];
  cards.push(new Card(name, addRecording));
  return [cards.at(-1), { model: id, keywords: keyTerms() }];
}

async function untilEnded(card, work) {
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") card.showProblem(error);
    if (error.status === 401) connect(false);
  }
  card.end();
}

function addRecording(file, name) {
  const [card, settings] = newCard(name);
  card.setAudio(file);
  card.showStatus("Waiting its turn…");
  card.stopping.signal.addEventListener("abort", () => card.end());
  async function work() {
    card.showStatus("Transcribing…");
    await file.slice(0, 1).arrayBuffer().catch(() => {
      throw new Error("It cannot be read. Is it a folder, or has it been moved?");
    });
    for await (const update of transcribe(file, settings, card.stopping.signal)) {
      if (update.segment) card.add(update.segment);
      else if (update.notices) card.complete(update);
      else card.showProgress(update.done, update.total);
    }
  }
  uploads = uploads.then(() => untilEnded(card, work));
}

function addFiles(files) {
  for (const file of models.length ? files : []) addRecording(file, file.name);
}

async function listen() {
  const microphone = await Microphone.open();
  const now = new Date().toLocaleString("sv").replaceAll(":", "-"); // sorts by time, and suits a file's name
  const [card, settings] = newCard(`Microphone ${now}`);
  card.showStatus("Listening…");
  card.hasUnsavedAudio = true;
  card.part(".stop").focus();
  microphone.track.onended = () => card.stopping.abort();
  await untilEnded(card, async () => {
    const notices = await caption(microphone, settings, card, card.stopping.signal).finally(() => {
      microphone.close();
      card.setAudio(microphone.wav());
    });
    card.complete({ duration: card.audio.size / 2 / microphone.rate, notices });
  });
}

find("#unlock").onsubmit = (event) => {
  event.preventDefault();
  useKey(find("#key").value);
  connect(true);
};
find("#choose").onclick = () => find("#file").click();
find("#file").onchange = ({ target }) => {
  addFiles(target.files);
  target.value = "";
};
find("#microphone").onclick = async ({ target }) => {
  [target.disabled, find("#problem").textContent] = [true, ""];
  await listen().catch((error) => (find("#problem").textContent = error.message));
  target.disabled = false;
};

// Anywhere on the page, or a near miss would open the file in its place.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") addFiles(event.dataTransfer.files);
  });
}
addEventListener("beforeunload", (event) => cards.some((card) => card.isUnsaved) && event.preventDefault());

connect(false);
