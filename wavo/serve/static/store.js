// Keeps the cards and settings in this browser. Each line is a row of its own, so a keystroke writes little.

const TABLES = ["cards", "segments", "audio", "originals"]; // a row's key is [its card's id, its number]

const otherTabs = new BroadcastChannel("wavo");
const opening = new Promise((resolve, reject) => {
  const request = indexedDB.open("wavo", 1);
  request.onupgradeneeded = () => [...TABLES, "settings"].forEach((name) => request.result.createObjectStore(name));
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

const rowsOf = (id) => IDBKeyRange.bound([id], [id, Infinity]);

// Resolves with the result of the request that `work` returns, once all is stored.
async function transact(table, mode, work) {
  const transaction = (await opening).transaction(table, mode);
  const request = work(transaction.objectStore(table));
  transaction.commit(); // at once, in case the page is closing
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export function onChangeElsewhere(callback) {
  otherTabs.onmessage = ({ data: id }) => callback(id);
}

// `rows` has pairs of a number and a value.
export async function put(table, id, rows) {
  await transact(table, "readwrite", (store) => rows.forEach(([number, value]) => store.put(value, [id, number])));
  otherTabs.postMessage(id);
}

// The originals are only a convenience, so they give way to text.
export function dropOriginals() {
  return transact("originals", "readwrite", (store) => store.clear());
}

export function keepSettings(settings) {
  return transact("settings", "readwrite", (store) => (settings ? store.put(settings, 0) : store.clear()));
}

export function loadSettings() {
  return transact("settings", "readonly", (store) => store.get(0));
}

export async function cardIds() {
  return (await transact("cards", "readonly", (store) => store.getAllKeys())).map(([id]) => id);
}

// Resolves with null if the card has been removed.
export async function load(id) {
  const reads = TABLES.map((table) => transact(table, "readonly", (store) => store.getAll(rowsOf(id))));
  const [[record], segments, audio, [original]] = await Promise.all(reads);
  return record ? { record, segments, audio, original } : null;
}

export async function remove(id) {
  await Promise.all(TABLES.map((table) => transact(table, "readwrite", (store) => store.delete(rowsOf(id)))));
  otherTabs.postMessage(id);
}
