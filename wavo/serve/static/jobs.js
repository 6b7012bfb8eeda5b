// The work that fills a card: transcribing a recording or the microphone, opening a saved transcript, adding audio.

import { clock } from "./player.js";
import * as server from "./server.js";
import { models } from "./settings.js";

const DECODED_RATE = 16000;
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
    const decoding = decoded(card, file).then((samples) => card.setAudio(samples)).catch((error) => error);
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
    const samples = await decoded(card, file);
    const seconds = samples.size / 2 / DECODED_RATE;
    if (seconds < card.editor.lines.at(-1)?.segment.start) {
      throw new Error(`It ends at ${clock(seconds)}, before the transcript does, so it is not its recording.`);
    }
    card.keepRecord({ attached: file.name, rate: DECODED_RATE });
    card.keepOriginal(file);
    card.setAudio(samples);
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
    const notices = await captioning.catch(async (error) => {
      if (microphone.isClosed) throw error;
      card.showProblem(`${error.message} The recording goes on without captions; transcribe it after Stop.`);
      await new Promise((resolve) => microphone.addEventListener("close", resolve));
      throw new Error("The captions broke off, but all the audio is here. Transcribe again for the whole text.");
    });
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
function decoded(card, file) {
  const { language, track, channel } = card.record.settings;
  const model = models.find(({ id }) => id === card.record.settings.model)?.id; // its language may choose the track
  return server.decode(file, { model, language, track, channel }, card.removing.signal);
}

async function requireReadable(file) {
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error("It cannot be read. Is it a folder, or has it been moved?");
  });
}
