"use strict";
// Whatever the server or a model wrote reaches the page as a text node, never as markup.

const POLL_MS = 1000;
const SAMPLES = 120;
const HUES = 6;
const PARTS = {
  weights: "Weights", kv: "KV cache", compute: "Compute", overhead: "Overhead", cache: "Prompt cache",
};
const TONES = { load: "good", refusal: "bad", death: "bad" };

const $ = (id) => document.getElementById(id);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const count = (number) => number.toLocaleString("en");

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function size(bytes) {
  const mib = bytes / 2 ** 20;
  return mib >= 1024 ? `${(mib / 1024).toFixed(2)} GiB` : `${Math.round(mib)} MiB`;
}

const hues = new Map();
function tinted(node, model) {
  if (!hues.has(model)) hues.set(model, hues.size % HUES);
  node.style.setProperty("--hue", `var(--hue-${hues.get(model)})`);
  return node;
}

// Redrawing what has not changed would drop a selection or an open tooltip.
const drawn = new WeakMap();
function redraw(node, data, build) {
  const signature = JSON.stringify(data);
  if (drawn.get(node) === signature) return;
  drawn.set(node, signature);
  node.replaceChildren(...build(data));
}

// The server

async function request(path, body, signal) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { "x-api-key": sessionStorage.getItem("key") ?? "" },
    signal,
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `HTTP ${response.status}`), { status: response.status });
}

const ask = async (path, body, signal) => (await request(path, body, signal)).json();

async function* jsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

async function act(button, body) {
  button.disabled = true;
  $("action-error").textContent = "";
  await ask("api/generate", body).catch((error) => { $("action-error").textContent = error.message; });
  button.disabled = false;
}

// Figures over time

const samples = [];

function drawChart(svg, values, least) {
  const top = Math.max(least, ...values) * 1.15;
  const step = SAMPLES / Math.max(values.length - 1, 1);
  const points = values.map((value, i) => `${(i * step).toFixed(2)},${(39 - (38 * value) / top).toFixed(2)}`);
  svg.querySelector(".line").setAttribute("d", `M${points.join("L")}`);
  svg.querySelector(".area").setAttribute("d", `M0,40L${points.join("L")}V40Z`);
}

function showFigures(state) {
  const time = performance.now() / 1000, last = samples.at(-1);
  const memory = sum(state.devices, (device) => device.measured);
  const rate = last ? Math.max(0, state.output_tokens - last.tokens) / (time - last.time) : 0;
  samples.push({ time, memory, rate, tokens: state.output_tokens, queued: state.queued });
  if (samples.length > SAMPLES + 1) samples.shift();
  const rates = samples.map((sample) => sample.rate);
  $("memory-now").textContent = size(memory);
  $("memory-of").textContent = `of ${size(sum(state.devices, (device) => device.capacity))}`;
  $("rate-now").textContent = rate.toFixed(0);
  $("rate-peak").textContent = `peak ${Math.max(...rates).toFixed(0)}`;
  $("queue-now").textContent = state.queued;
  $("queue-running").textContent = `waiting, ${sum(state.models, (model) => model.requests)} running`;
  drawChart($("memory-chart"), samples.map((sample) => sample.memory), 1);
  drawChart($("rate-chart"), rates, 10);
  drawChart($("queue-chart"), samples.map((sample) => sample.queued), 4);
}

// Devices and loaded models

function gauge(label, segments, total, capacity) {
  const whole = Math.max(capacity, sum(segments, (segment) => segment.bytes), 1);
  const bar = el("div", "bar");
  for (const { model, part, bytes } of segments.filter((segment) => segment.bytes > 0)) {
    const piece = tinted(el("span", part), model);
    piece.style.width = `${(100 * bytes) / whole}%`;
    piece.title = `${model}: ${PARTS[part] ?? label}, ${size(bytes)}`;
    piece.dataset.model = model;
    bar.append(piece);
  }
  return el("div", "gauge", el("span", "quiet", label), bar, el("span", "", size(total)));
}

const plannedParts = (model, device) =>
  Object.keys(PARTS).map((part) => ({ model, part, bytes: device[part] }));

const heading = (name, about, figure) =>
  el("div", "row spread",
    el("span", "", el("b", "", name), " ", el("span", "quiet", about)), el("span", "quiet", figure));

function deviceBars(device, models) {
  const planned = models.flatMap((model) =>
    model.devices.filter(({ name }) => name === device.name).flatMap((share) => plannedParts(model.name, share)));
  const measured = models.map((model) =>
    ({ model: model.name, part: "measured", bytes: model.measured[device.name] ?? 0 }));
  return el("div", "",
    heading(device.name, device.description, `${size(device.capacity)} for models`),
    gauge("Planned", planned, device.planned, device.capacity),
    gauge("Measured", measured, device.measured, device.capacity));
}

function timeLeft(model) {
  if (model.expires_at === null) return "never";
  if (model.requests) return "when idle";
  const seconds = Math.max(0, Math.round(model.expires_at - Date.now() / 1000));
  if (seconds < 90) return `in ${seconds} s`;
  return seconds < 5400 ? `in ${Math.round(seconds / 60)} min` : `in ${Math.round(seconds / 3600)} h`;
}

const modelFigures = (model) => [
  size(model.planned),
  size(sum(Object.values(model.measured), (bytes) => bytes)),
  model.devices.filter((share) => share.layers).map((share) => `${share.layers} on ${share.name}`).join(", "),
  count(model.context_length),
  `${model.requests} of ${model.num_parallel}`,
  timeLeft(model),
];

function modelRow(name) {
  const button = el("button", "unload", "Unload");
  button.onclick = () => act(button, { model: name, keep_alive: 0 });
  const figures = Array.from({ length: 6 }, () => el("td"));
  return el("tr", "", el("td", "", tinted(el("span", "swatch"), name), name), ...figures, el("td", "", button));
}

function showModels({ devices, models }) {
  // The server's order changes with every request, which would move the buttons about.
  models.sort((a, b) => a.name.localeCompare(b.name) || a.pid - b.pid);
  redraw($("devices"), [devices, models], () => devices.map((device) => deviceBars(device, models)));
  // Rows stay while their figures change, so that a click cannot fall between two of them.
  const body = $("loaded").tBodies[0];
  redraw(body, models.map((model) => model.name), (names) => names.map(modelRow));
  models.forEach((model, row) =>
    modelFigures(model).forEach((text, column) => { body.rows[row].cells[column + 1].textContent = text; }));
  $("loaded").hidden = !models.length;
  $("nothing-loaded").hidden = models.length > 0;
}

const incidentRow = ({ time, kind, model, text }) =>
  el("li", "",
    el("time", "quiet", new Date(time * 1000).toLocaleTimeString("en-GB")),
    el("span", `pill ${TONES[kind] ?? "quiet"}`, kind),
    el("span", "", el("b", "", model), " ", text));

// The planner

let planning, planTimer;

const planRequest = () => ({
  model: $("plan-model").value,
  options: {
    num_ctx: Math.round(2 ** $("plan-context").value / 128) * 128,
    kv_cache_type: $("plan-cache").value || null,
  },
});

function planView(plan) {
  const verdict = el("span", `pill ${plan.fits ? "good" : "bad"}`, plan.fits ? "Fits" : "Does not fit");
  const evicts = plan.evicts.length ? [`Evicts ${plan.evicts.join(", ")}`] : [];
  const remarks = [...evicts, ...plan.suggestions.map(({ text }) => text), ...plan.notes];
  return [
    el("div", "row", verdict, el("span", "", el("b", "", size(plan.total)), ` for ${count(plan.context_length)} tokens`)),
    ...plan.devices.map((device) => el("div", "",
      heading(device.name, `${device.layers} layers`, `${size(device.available)} available`),
      gauge("Planned", plannedParts(plan.model, device), device.total, device.available))),
    el("ul", "quiet", ...remarks.map((remark) => el("li", "", remark))),
  ];
}

function replan() {
  const body = planRequest();
  $("plan-tokens").textContent = `${count(body.options.num_ctx)} tokens`;
  $("load").disabled = !body.model;
  planning?.abort();
  clearTimeout(planTimer);
  if (!body.model) return $("plan").replaceChildren(el("p", "quiet", "No model is stored yet; try pannier pull."));
  const { signal } = (planning = new AbortController());
  planTimer = setTimeout(async () => {
    const view = await ask("api/plan", body, signal).then(planView, (error) => [el("p", "bad", error.message)]);
    if (!signal.aborted) $("plan").replaceChildren(...view);
  }, 200);
}

async function showStored() {
  const names = (await ask("api/tags")).models.map((model) => model.name);
  for (const select of [$("plan-model"), $("chat-model")]) {
    const chosen = select.value;
    redraw(select, names, () => names.map((name) => new Option(name, name, false, name === chosen)));
  }
}

// The chat box

let messages = [], answering;

async function streamAnswer(bubble, answer, signal) {
  const thinking = el("div", "thinking"), content = el("div", "content");
  bubble.append(thinking, content);
  const response = await request("api/chat", { model: $("chat-model").value, messages }, signal);
  for await (const part of jsonLines(response)) {
    if (part.error) throw new Error(part.error);
    thinking.append(part.message.thinking ?? "");
    content.append(part.message.content);
    answer.content += part.message.content;
    for (const { message } of part.warnings ?? []) bubble.append(el("small", "quiet", message));
    $("transcript").scrollTop = $("transcript").scrollHeight;
  }
}

async function chat(event) {
  event.preventDefault();
  if (answering) return answering.abort();
  const content = $("prompt").value.trim();
  if (!content) return;
  const history = messages, bubble = el("div", "assistant"), answer = { role: "assistant", content: "" };
  history.push({ role: "user", content });
  $("transcript").append(el("div", "user", content), bubble);
  $("prompt").value = "";
  $("send").textContent = "Stop";
  const { signal } = (answering = new AbortController());
  await streamAnswer(bubble, answer, signal).catch((error) =>
    bubble.append(signal.aborted ? el("small", "quiet", "Stopped") : el("small", "bad", error.message)));
  if (answer.content) history.push(answer);
  else history.pop();
  answering = undefined;
  $("send").textContent = "Send";
}

// Keeping up to date

let polls = 0, planned;

function showLink(text, tone) {
  $("link").textContent = text;
  $("link").className = `pill ${tone}`;
}

async function refresh() {
  const state = await ask("ui/state");
  if (polls++ % 10 === 0) await showStored();
  $("dashboard").hidden = false;
  showLink("Live", "good");
  showFigures(state);
  showModels(state);
  redraw($("incidents"), state.incidents, (all) => all.toSorted((a, b) => b.time - a.time).map(incidentRow));
  // A plan depends on what else is loaded.
  const situation = JSON.stringify([$("plan-model").value, state.models.map((model) => model.pid)]);
  if (situation !== planned) replan();
  planned = situation;
}

function askForKey() {
  showLink("Locked", "quiet");
  $("key-error").textContent = sessionStorage.getItem("key") ? "That key was refused." : "";
  $("dashboard").hidden = true;
  $("unlock").hidden = false;
  $("key").select();
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    if (error.status === 401) return askForKey();
    showLink(error.status ? error.message : "No answer from the server", "bad");
  }
  setTimeout(poll, POLL_MS);
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  // A header holds bytes, so a key is sent as its UTF-8.
  sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode($("key").value.trim())));
  $("unlock").hidden = true;
  poll();
};
$("theme").onclick = () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (dataset.theme = isDark ? "light" : "dark"));
};
$("clear").onclick = () => {
  answering?.abort();
  messages = [];
  $("transcript").replaceChildren();
};
$("chat").onsubmit = chat;
$("load").onclick = () => act($("load"), planRequest());
for (const id of ["plan-model", "plan-cache", "plan-context"]) $(id).oninput = replan;

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
$("legend").append(...Object.entries(PARTS).map(([part, label]) => el("li", "", el("span", `swatch ${part}`), label)));
ask("api/version").then(({ pannier }) => { $("version").textContent = pannier; });
poll();
