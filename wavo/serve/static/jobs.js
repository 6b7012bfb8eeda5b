// The work that fills a card: transcribing a recording or the microphone, opening a saved transcript, adding audio.

import * as server from "./server.js";
import { models } from "./settings.js";

const BLOCKS_IN_A_PART = 40; // two seconds of the microphone are stored at a time
const SILENT_BLOCKS = 80; // four seconds
const FAINTEST = 4; // of 32,768; a microphone that is not muted always hears more
const SILENCE = "The microphone gives only silence. Is it muted, or has the browser picked another one?";

let uploads = Promise.resolve(); // they take turns: a browser has only a few connections for a server

export function transcribeFile(card, file) {
  const { signal } = card.stopping;
  card.keepOriginal(file);
  card.showStatus("Waiting its turn…");
  signal.addEventListener("abort", () => card.end());
  async function work() {
    signal.throwIfAborted();
    card.showStatus("Transcribing…");
    await requireReadable(file);
    const decoding = addAudio(card, file).catch((error) => error);
    for await (const update of server.transcribe(file, card.record.settings, signal)) {
      if (update.segment) card.editor.add([update.segment]);
      if (update.total) card.showProgress(update.done / update.total);
      if (update.turns?.length) card.editor.label(update.turns);
      if (update.about) card.complete(update.about);
    }
    const failure = await decoding; // only now, as the transcription would mostly have failed for the same cause
    if (failure) throw failure;
  }
  uploads = uploads.then(() => untilEnded(card, work));
}

export function openTranscript(card, saved, recording) {
  card.showStatus("Opening…");
  return untilEnded(card, async () => {
    await requireReadable(saved);
    const { segments, ...about } = JSON.parse(await (await server.render(saved, "json", card.stopping.signal)).text());
    const { language, track, channel } = about.options ?? {}; // these decide which audio was read
    const source = about.source ?? recording?.name ?? saved.name.replace(/\.partial(?=\.\w+$)/, "");
    const partial = about.partial || /\.partial\.\w+$/.test(saved.name);
    const model = about.model?.split(", ")[0];
    const settings = { model, language: language === "auto" ? null : language, track, channel };
    card.keepRecord({ about: { source }, settings });
    card.editor.add(segments);
    card.complete({ ...about, partial });
    card.keepRecord({ downloaded: card.record.changes });
    if (recording) await attachRecording(card, recording);
  });
}

export async function attachRecording(card, file) {
  card.showProblem("");
  try {
    await requireReadable(file);
    await addAudio(card, file);
    card.keepOriginal(file);
  } catch (error) {
    card.showProblem(`${file.name}: ${error.message}`);
  }
}

export function transcribeMicrophone(card, microphone) {
  const unstored = [];
  let heard = 0; // blocks
  let isSilent = true;
  const storePart = () => unstored.length && card.addAudio(new Blob(unstored.splice(0)));

  card.keepRecord({ rate: microphone.rate, hasUnsavedAudio: true });
  card.showStatus("Listening…");
  card.stopping.signal.addEventListener("abort", () => microphone.close());
  microphone.addEventListener("block", ({ data }) => {
    const peak = data.reduce((most, sample) => Math.max(most, Math.abs(sample)), 0);
    card.showProgress(Math.sqrt(peak / 32768)); // the bar is a level meter here
    if (isSilent && peak >= FAINTEST) card.showProblem("");
    isSilent &&= peak < FAINTEST;
    if (++heard === SILENT_BLOCKS && isSilent) card.showProblem(SILENCE);
    if (unstored.push(data) === BLOCKS_IN_A_PART) storePart();
  });
  microphone.addEventListener("close", () => {
    storePart();
    card.showAudio();
    card.showStatus("Finishing…");
    if (isSilent) card.showProblem(SILENCE);
  });
  return untilEnded(card, async () => {
    const captioning = server.caption(microphone, card.record.settings, (event) => card.showCaption(event));
    const notices = await captioning.finally(() => microphone.close());
    const samples = card.audio.reduce((sum, part) => sum + part.size / 2, 0);
    card.complete({ duration: samples / microphone.rate, notices, partial: false });
  });
}

async function untilEnded(card, work) {
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") card.showProblem(error.message);
  }
  card.end();
}

// Stop does not end this, since what has been transcribed still needs its sound.
async function addAudio(card, file) {
  const { language, track, channel } = card.record.settings;
  const model = models.find(({ id }) => id === card.record.settings.model)?.id; // its language may choose the track
  card.addAudio(await server.decode(file, { model, language, track, channel }, card.removing.signal));
  card.showAudio();
}

async function requireReadable(file) {
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error("It cannot be read. Is it a folder, or has it been moved?");
  });
}
