// Everything from the server is set as text, never as markup.

const percent = (share) => `${Math.round(100 * share)}%`;
const CHARTS = [
  { key: "latency_ms", title: "Latency", show: (ms) => `${ms.toFixed(1)} ms` },
  { key: "rss_mib", title: "RAM", show: (mib) => `${Math.round(mib)} MiB` },
  { key: "reliable_share", title: "Reliable", show: percent, least: 1 },
  { key: "drift", title: "Drift", show: (drift) => drift.toFixed(2), least: 1 },
];

const $ = (selector, within = document) => within.querySelector(selector);
const clone = (id) => $(id).content.firstElementChild.cloneNode(true);
const cards = new Map();

async function call(path, options = {}) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  $("#login").hidden = response.status !== 401;
  $("#main").hidden = response.status === 401;
  const body = await response.json();
  if (response.status === 401) throw new Error(token ? "That token is wrong." : "This server needs its token.");
  if (!response.ok) throw new Error(body.error);
  return body;
}

function complain(error) {
  $("#problem").hidden = !error;
  $("#problem").textContent = error instanceof TypeError ? "The device is not answering." : error?.message;
}

function drawChart(figure, { key, show, least }, history) {
  const points = history.map((point, index) => [index, point[key]]).filter(([, value]) => value !== null);
  const highest = Math.max(0, ...points.map(([, value]) => value));
  const top = least ? Math.max(least, highest) : 1.15 * highest || 1;
  const places = points.map(([index, value]) => `${(100 * index) / Math.max(history.length - 1, 1)},${40 - (40 * value) / top}`);
  $("path", figure).setAttribute("d", places.length ? `M${places[0]} L${places.join(" ")}` : "");
  $("strong", figure).textContent = points.length ? show(points.at(-1)[1]) : "–";
  const seconds = history.length ? Math.round(history.at(-1).time - history[0].time) : 0;
  $("small", figure).textContent = `0 to ${show(top)}, last ${seconds} s`;
}

function newCard(name) {
  const card = clone("#source");
  const press = (action) => call(`${action}?source=${encodeURIComponent(name)}`, { method: "POST" }).then(refresh, complain);
  $("h2", card).textContent = name === "http" ? "Uploaded photos" : name;
  $(".toggle", card).onclick = () => press($(".toggle", card).value);
  $(".reset", card).onclick = () => confirm(`Forget everything learned from ${name}?`) && press("reset");
  for (const chart of CHARTS) {
    const figure = $(".charts", card).appendChild(clone("#chart"));
    $("span", figure).textContent = chart.title;
  }
  cards.set(name, card);
  $("#sources")[name === "http" ? "append" : "prepend"](card);
  return card;
}

function drawSource(source, method) {
  const card = cards.get(source.name) ?? newCard(source.name);
  const { latest } = source;
  card.hidden = source.name === "http" && !latest;
  const working = { adapac: "adapting", shadow: "shadow mode", none: "frozen" }[method];
  $(".state", card).textContent = !source.connected ? "no signal" : source.paused ? "paused" : working;
  $(".state", card).classList.toggle("down", !source.connected || source.paused);
  Object.assign($(".toggle", card), source.paused ? { value: "resume", textContent: "Resume" } : { value: "pause", textContent: "Pause" });
  $(".latest img", card).hidden = !latest;
  if (latest) {
    $(".latest img", card).src = latest.image;
    $(".latest strong", card).textContent = latest.label;
    const notes = [percent(latest.confidence), latest.reliable ? "reliable" : "not reliable", ...latest.flags];
    $(".latest span", card).textContent = notes.join(" · ");
  }
  $(".counts", card).textContent = `${source.frames} frames · ${source.dropped} dropped · ${source.rollbacks} rollbacks`;
  CHARTS.forEach((chart, index) => drawChart($(".charts", card).children[index], chart, source.history));
  $(".doubts", card).hidden = !source.unsure.length;
  $(".unsure", card).replaceChildren(...source.unsure.map((frame) => {
    const figure = clone("#thumbnail");
    $("img", figure).src = frame.image;
    $("figcaption", figure).textContent = `${frame.label} ${percent(frame.confidence)}`;
    return figure;
  }));
}

async function refresh() {
  try {
    const { runtime, sources } = await call("status");
    $("#runtime").textContent = `bundle ${runtime.bundle} · ${runtime.precision} on ${runtime.provider} · ${runtime.engine} engine`;
    for (const source of sources.toReversed()) drawSource(source, runtime.method);
    for (const [name, card] of cards) if (!sources.some((source) => source.name === name)) $(".state", card).textContent = "finished";
    complain(null);
  } catch (error) {
    complain(error);
  }
}

async function upload(file) {
  if (!file) return;
  try {
    const answer = await call("predict", { method: "POST", body: file });
    $("#result").textContent = `${file.name}: ${answer.label}, ${percent(answer.confidence)}`;
    await refresh();
  } catch (error) {
    $("#result").textContent = `${file.name}: ${error.message}`;
  }
}

for (const input of document.querySelectorAll("#upload input")) {
  input.onchange = () => upload(input.files[0]).then(() => (input.value = ""));
}
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dropping");
  upload(event.dataTransfer.files[0]);
};
$("#login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("#token").value);
  refresh();
};

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
