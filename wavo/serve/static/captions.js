// Sends a microphone's audio to the server, and shows the captions on a card.

import { openSocket } from "./server.js";

const MOST_BLOCKS = 200; // in one message

// Resolves with the notices, once all that was said until the signal has settled.
export function caption(microphone, settings, card, signal) {
  const socket = openSocket();
  let [sent, isAnswered, problem, notices] = [0, false, null, null];

  // One message at a time: a server that falls behind then gets more at once, and so catches up.
  function send() {
    const blocks = microphone.blocks.slice(sent, sent + MOST_BLOCKS);
    if (!isAnswered || problem || !(blocks.length || signal.aborted)) return;
    socket.send(blocks.length ? new Blob(blocks) : "stop");
    [sent, isAnswered] = [sent + blocks.length, false];
  }

  microphone.onBlock = send;
  signal.addEventListener("abort", () => (microphone.close(), send()));
  socket.onopen = () => socket.send(JSON.stringify({ ...settings, rate: microphone.rate }));
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    for (const { final, ...segment } of message.events ?? []) {
      card.showPartial(final ? "" : segment.text);
      if (final) card.add(segment);
    }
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
