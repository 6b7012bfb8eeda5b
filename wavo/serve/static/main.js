// Starts a card for each file and each use of the microphone, and brings back those that the browser has kept.

import { Card, stemOf } from "./card.js";
import { attachRecording, openTranscript, transcribeFile, transcribeMicrophone } from "./jobs.js";
import { Microphone } from "./microphone.js";
import { currentSettings, forgetSettings, refreshModels } from "./settings.js";
import * as store from "./store.js";

const SAVED = /\.(json|srt|vtt)$/i;
const DOCUMENT = /\.(txt|tsv|md|docx)$/i;
const SYNC_MS = 300; // another tab's changes are taken in once they pause for so long

const find = (selector) => document.querySelector(selector);
const actions = { onAgain: transcribeAgain, onAttach: attachRecording };
const syncTimers = new Map();
let allCards = [];
let lastUsed = null; // the card that the keys control

const cards = () => allCards.filter((card) => card.element.isConnected);

function showProblem(error) {
  find("#problem p").textContent = error?.message ?? "";
  find("#problem").hidden = !error;
}

// Cards are in the order of their ids, which are the times at which they were begun: the latest comes first.
function place(card) {
  const next = cards().find(({ record }) => record.id < card.record.id);
  find("#cards").insertBefore(card.element, next?.element ?? null);
  allCards = [...cards(), card].sort((a, b) => b.record.id - a.record.id);
  for (const type of ["focusin", "pointerdown"]) card.element.addEventListener(type, () => (lastUsed = card));
  return card;
}

function newCard(source, settings) {
  const titles = cards().map(({ record }) => record.title);
  let title = source;
  for (let number = 2; titles.includes(title); number++) title = `${source} (${number})`;
  const id = Math.max(Date.now(), ...allCards.map(({ record }) => record.id + 1));
  lastUsed = place(new Card({ id, title, settings, about: { source, partial: true } }, actions));
  lastUsed.keepRecord({});
  lastUsed.element.scrollIntoView({ block: "nearest" });
  navigator.storage?.persist(); // or the browser may drop it all when the disk is short
  return lastUsed;
}

// With `changes`, it keeps the card's own settings otherwise.
function transcribeAgain(card, changes) {
  const settings = changes ? { ...card.record.settings, ...changes } : currentSettings();
  const needsOriginal = settings.track > 1 || settings.channel > 1 || settings.split_channels;
  if (needsOriginal && !card.original) return card.showProblem("For that, drop the recording on the page again.");
  transcribeFile(newCard(card.record.about.source, settings), card.original ?? card.player.wav);
}

// As talk.json, talk.wav.json, talk.en.srt and talk.partial.json are of talk.wav.
function belongTogether(transcriptName, recording) {
  return transcriptName.startsWith(`${stemOf(recording.name)}.`);
}

async function addFiles(files) {
  const documents = files.filter(({ name }) => DOCUMENT.test(name));
  showProblem(documents.length && new Error(`${documents[0].name}: only JSON, SRT and VTT can be opened again.`));
  const saved = files.filter(({ name }) => SAVED.test(name));
  const recordings = files.filter((file) => !saved.includes(file) && !documents.includes(file));
  const isOnePair = saved.length === 1 && recordings.length === 1;
  const recordingOf = ({ name }) => recordings.find((recording) => isOnePair || belongTogether(name, recording));
  await refreshModels().catch(() => {}); // it may wait for the key; if it fails, so does each card, and says why
  for (const file of saved) openTranscript(newCard(file.name, {}), file, recordingOf(file));
  for (const file of recordings.filter((recording) => !saved.map(recordingOf).includes(recording))) {
    const silent = cards().find((card) => card.lacksAudio && belongTogether(card.record.title, file));
    silent?.element.scrollIntoView();
    if (silent) attachRecording(silent, file);
    else transcribeFile(newCard(file.name, currentSettings()), file);
  }
}

async function listen() {
  await refreshModels(); // a WebSocket cannot tell that its key is wrong
  const microphone = await Microphone.open();
  const now = new Date().toLocaleString("sv").replaceAll(":", "-"); // sorts by time, and suits a file's name
  const { model, language, keyterms, translates } = currentSettings();
  const card = newCard(`Microphone ${now}`, { model, language, keyterms, translates });
  card.part(".stop").focus();
  await transcribeMicrophone(card, microphone);
}

async function restore(id) {
  const stored = await store.load(id);
  const shown = cards().find(({ record }) => record.id === id);
  if (shown?.isWorking) return;
  shown?.close();
  if (stored) place(Card.restored(stored, actions));
}

find("#choose").onclick = () => find("#file").click();
find("#file").onchange = ({ target }) => {
  addFiles([...target.files]);
  target.value = "";
};
find("#microphone").onclick = async ({ target }) => {
  showProblem(null);
  target.disabled = true;
  await listen().catch(showProblem);
  target.disabled = false;
};
find("#problem button").onclick = () => showProblem(null);
find("#forget").onclick = () => {
  if (!confirm("Delete every transcript, its audio and your settings from this browser?")) return;
  cards().forEach((card) => card.remove());
  forgetSettings();
};

// Anywhere on the page, or a near miss would open the file in its place.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") addFiles([...event.dataTransfer.files]);
  });
}

function onKey(event) {
  const card = lastUsed?.element.isConnected ? lastUsed : cards()[0];
  if (!card || event.isComposing || event.target.closest("#settings, dialog")) return;
  // Outside a field that is being changed, the browser's own undo would reach into another, such as a speaker's name.
  const isTyping = event.target.matches("input") || card.editor.lines.some((line) => line.isBeingChanged);
  const command = (event.ctrlKey || event.metaKey) && !event.altKey && !isTyping && event.key.toLowerCase();
  if (command === "y" || (command === "z" && event.shiftKey)) card.editor.redo();
  else if (command === "z") card.editor.undo();
  else if (event.key === "F8") card.editor.nextDoubt();
  else if (event.key === "Enter" && event.shiftKey) card.player.stepBack();
  else if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) card.player.toggle();
  else return;
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("keydown", onKey, { capture: true }); // before a line takes Enter for the end of its correction
addEventListener("beforeunload", (event) => cards().some((card) => card.wouldLoseWork) && event.preventDefault());

store.onChangeElsewhere((id) => {
  clearTimeout(syncTimers.get(id));
  syncTimers.set(id, setTimeout(restore, SYNC_MS, id));
});
refreshModels().then(() => cards().forEach((card) => card.showNotices()), showProblem); // remedies depend on them
store.cardIds().then((ids) => Promise.all(ids.map(restore))).catch(showProblem);
