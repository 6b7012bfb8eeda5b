// The form of settings: what the server's models allow in it, and what it means. It is remembered in this browser.

import { listModels } from "./server.js";
import { keepSettings, loadSettings } from "./store.js";

const MOST_SPEAKERS = 10; // that the list offers
const MARKER = /^([-*•]|\d+[.)])\s+/; // of an item in a list

const form = document.querySelector("#settings");
const fields = form.elements;
let chosen = {}; // by field, whether or not the server offers it now
export let models = [];

const restoring = loadSettings().catch(() => {}).then((stored) => {
  chosen = { ...stored, ...chosen };
  show();
});

export async function refreshModels() {
  await restoring;
  const latest = await listModels();
  if (JSON.stringify(latest) === JSON.stringify(models)) return;
  models = latest;
  show();
}

export function languageName(code) {
  const name = models.map(({ languages }) => languages[code]).find(Boolean) ?? code;
  return name.replace(/\b\w/g, (letter) => letter.toUpperCase());
}

// The settings as the server takes them.
export function currentSettings() {
  const speakers = fields.speakers.value;
  return {
    model: fields.model.value || null,
    language: fields.language.value || null,
    keyterms: keyTerms(fields.keyterms.value),
    translates: fields.translates.checked,
    speakers: speakers === "true" || Number(speakers) || false,
    split_channels: speakers === "channels",
    track: fields.track.valueAsNumber || null,
    channel: (speakers !== "channels" && fields.channel.valueAsNumber) || null,
  };
}

export function describe({ model, language, keyterms = [], translates, speakers, split_channels, track, channel }) {
  return [
    model,
    language && languageName(language),
    translates && "translated",
    speakers && (speakers === true ? "speakers by voice" : `${speakers} speakers`),
    split_channels && "a speaker to a channel",
    track && `track ${track}`,
    channel && `channel ${channel}`,
    keyterms.length && `${keyterms.length} key ${keyterms.length > 1 ? "terms" : "term"}`,
  ].filter(Boolean);
}

export function forgetSettings() {
  chosen = {};
  keepSettings(null).catch(() => {});
  show();
}

function show() {
  const model = models.find(({ id }) => id === chosen.model) ?? models[0];
  const codes = Object.keys(model?.languages ?? {}).sort((a, b) => languageName(a).localeCompare(languageName(b)));
  const canTranslate = Boolean(model?.tasks.includes("translate"));
  offer(fields.model, models.map(({ id }) => [id, id]));
  offer(fields.language, [["", "Any"], ...codes.map((code) => [code, languageName(code)])].slice(codes.length === 1));
  for (const name of ["speakers", "track", "channel", "keyterms"]) fields[name].value = chosen[name] ?? "";
  fields.channel.disabled = chosen.speakers === "channels";
  fields.translates.checked = canTranslate && chosen.translates;
  fields.translates.parentElement.hidden = !canTranslate;
  document.querySelector("#purpose").textContent = model?.purpose ? `${model.id}: ${model.purpose}` : "";
}

function offer(select, options) {
  const optionOf = ([value, text]) => new Option(text, value, false, value === chosen[select.name]);
  select.replaceChildren(...options.map(optionOf));
}

// A list's bullets, brackets, quotes and last full stop would be written into the transcript with the term.
function keyTerms(typed) {
  const list = typed.trim().replace(/^\[(.*)\]$/s, "$1").replace(/([,;]\s[^.]*)\.$/, "$1");
  const items = list.split(/[,;\t\n，；、]/).map((item) => item.trim()).filter(Boolean);
  // Outside a list, a number is a part of its term, as in "1. FC Köln".
  const isList = items.filter((item) => MARKER.test(item)).length > Math.max(items.length / 2, 1);
  const unmarked = items.map((item) => item.replace(isList ? MARKER : /^[-*•]\s+/, ""));
  return unmarked.map((item) => item.replace(/^["“]|["”]$/g, "").replace(/^['‘`*]+(.*?)['’`*]+$/, "$1"));
}

for (let count = 2; count <= MOST_SPEAKERS; count++) fields.speakers.add(new Option(`${count}, by voice`, count));
form.onsubmit = (event) => event.preventDefault();
form.oninput = ({ target }) => {
  chosen[target.name] = target.type === "checkbox" ? target.checked : target.value;
  if (target instanceof HTMLSelectElement) show();
  keepSettings(chosen).catch(() => {}); // a card says so if nothing can be kept
};
