// Whatever a person or a model wrote enters the page as text nodes, never as HTML.

const POLL_MS = 3000;
const PATIENCE_MS = 20000; // for the list of models
const $ = (id) => document.getElementById(id);
const selects = [$("left"), $("right")];
const settings = [...document.querySelectorAll("#settings input")];
const edited = new Set(); // the settings that the user chose; the others follow the server
let key = ""; // not stored, and gone with the tab
let models = new Map();
let turns = []; // { question, element, answers }, with one answer for each side that was asked
let running = null; // the AbortController of the answers being written
let offline = false;

function add(parent, className, textContent = "", tag = "div") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

const countTokens = (count) => `${count.toLocaleString("en")} token${count === 1 ? "" : "s"}`;

// --- Requests. A failure is an Error with `status` and `code`. Status 0 is a server that did not answer.

const failure = (status, code) => Object.assign(new Error(), { status, code });
const isUnreachable = (error) => [0, 502, 504].includes(error.status); // the last two are a proxy's word for it

function unreachable() {
  throw failure(0);
}

async function call(path, init = {}) {
  if (/[^!-~]/.test(key)) throw failure(401); // no server has such a key, and fetch would refuse the header
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/${path}`, { ...init, headers }).catch(unreachable);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw failure(response.status, body?.error?.code);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const part = await reader.read().catch(unreachable);
    if (part.done) unreachable();
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(500, chunk.error.code);
      yield chunk;
    }
  }
}

// The server's own messages are for programmers: they name parameters and flags.
function explain(error, model) {
  const { status, code } = error;
  if (isUnreachable(error)) return "The server cannot be reached. Start it again, or check the network. This page reconnects by itself.";
  if (status === 401) return "The server needs its key first.";
  if (status === 403) return "A server without a key answers only on its own computer. Open this page there, at the address that the server printed.";
  if (status === 429) return "The server is busy. Try again in a moment.";
  if (status === 503) return "The server is stopping, or is changing models. Try again in a moment.";
  if (!model) return "The server did not list its models. Its log may say why.";
  if (status === 413 || code === "context_length_exceeded") {
    return `This question is too long for ${model.root}, which holds ${countTokens(model.max_model_len)}. Shorten it.`;
  }
  if (code === "model_not_found") return `${model.root} is no longer on the server. Choose another model.`;
  if (code === "model_unusable") return `${model.root} cannot be used: it is damaged, or its base model has changed. Choose another model.`;
  if (status < 500) return "The server refused this question. Check the settings, or start a new chat.";
  return "The server failed to answer. Its log may say why.";
}

// --- The server's state: whether it is there, whether it wants a key, its models and their settings.

function notify(message, { isError = true, canResend = false } = {}) {
  if ($("message").textContent !== message) $("message").textContent = message; // a screen reader says each change
  $("message").className = isError ? "error" : "";
  $("notice").hidden = !message;
  $("resend").hidden = !message || !canResend;
}

function askForKey(wasWrong) {
  if (!$("unlock").hidden && !wasWrong) return;
  $("key-request").textContent = wasWrong ? "That key is wrong. Enter it again." : "Enter this server's key to chat.";
  $("key-request").className = wasWrong ? "error" : "";
  $("unlock").hidden = false;
  $("key").focus();
  $("key").select();
}

// Each side keeps its model for as long as the server has it.
function showModels(list) {
  models = new Map(list.map((model) => [model.root, model])); // the default is first, and under its real name
  const names = [...models.keys()];
  if (names.join("\n") === [...$("left").options].map((option) => option.value).join("\n")) return;
  const fallbacks = [names[0], names.slice(1).find((name) => !name.endsWith("-best")) ?? names[0]];
  const changes = selects.flatMap((select, side) => {
    const chosen = select.value;
    select.replaceChildren(...names.map((name) => new Option(name, name)));
    select.value = models.has(chosen) ? chosen : fallbacks[side];
    if (!chosen || select.hidden || select.value === chosen) return [];
    return [`${chosen} is no longer on the server, so ${select.value} takes its place.`];
  });
  if (changes.length) notify(changes.join("\n"), { isError: false, canResend: !$("resend").hidden });
}

function showSettings() {
  const defaults = models.get($("left").value)?.defaults ?? {};
  for (const input of settings) {
    input.placeholder = defaults[input.name] ?? "";
    if (!edited.has(input)) input.value = input.placeholder;
  }
  const known = settings.filter((input) => input.value);
  $("summary").textContent = known.map((input) => `${input.labels[0].textContent}${input.value}`).join(" · ");
}

function showButtons() {
  $("stop").hidden = !running;
  $("send").setAttribute("aria-disabled", Boolean(running) || !models.size);
}

async function refresh({ keyIsNew = false } = {}) {
  const keySent = key;
  const { data, error } = await call("models", { signal: AbortSignal.timeout(PATIENCE_MS) })
    .then((response) => response.json())
    .catch((error) => ({ error }));
  if (key !== keySent) return;
  const canResend = !$("resend").hidden;
  if (error ? error.status !== 401 : !data.length) {
    offline = true;
    return notify(error ? explain(error) : "The server has no model that it can open.", { canResend });
  }
  if (offline) notify(error ? "" : "The server is back.", { isError: false, canResend });
  offline = false;
  if (error) return askForKey(keyIsNew);
  if (!$("unlock").hidden) $("question").focus();
  $("unlock").hidden = true;
  showModels(data);
  showSettings();
  showButtons();
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

// --- The chat.

const tokensIn = (history) => history.reduce((sum, answer) => sum + answer.tokens, 0);

// A model reads its own answer to each earlier question. Where it was not asked, it reads the answer that is shown.
function historyFor(model, side, turn) {
  if (!model.chat) return [];
  return turns.slice(0, turns.indexOf(turn)).flatMap(({ answers }) => {
    const nearestFirst = [answers[side], answers[1 - side]].filter(Boolean);
    const own = nearestFirst.filter((answer) => answer.model.root === model.root);
    return (own.length ? own : nearestFirst).find((answer) => answer.messages) ?? [];
  });
}

// Forget the oldest exchanges until half of the context is free, and more if the question still does not fit.
// `history` ends up as what was sent.
async function request(model, history, question, signal) {
  const chosen = [...edited].filter((input) => input.value).map((input) => [input.name, input.valueAsNumber]);
  const options = { ...Object.fromEntries(chosen), stream: true, stream_options: { include_usage: true } };
  while (tokensIn(history) > model.max_model_len / 2) history.shift();
  for (;;) {
    const messages = [...history.flatMap((answer) => answer.messages), question];
    const body = JSON.stringify({ model: model.root, messages, ...options });
    try {
      return await call("chat/completions", { method: "POST", body, signal });
    } catch (error) {
      if (error.code !== "context_length_exceeded" || !history.shift()) throw error;
    }
  }
}

// Follow the answer, unless the reader has scrolled up.
function keepInView(change) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

// Write one side's answer into its card. It joins the history unless it fails: a stopped or empty one does too.
async function writeAnswer(turn, side, card) {
  const [model, { signal }] = [models.get(selects[side].value), running];
  const question = { role: "user", content: turn.question };
  const history = historyFor(model, side, turn);
  const earlierTurns = history.length;
  const answer = (turn.answers[side] = { model, tokens: 0 });
  card.replaceChildren();
  const [reasoning, text, note] = [add(card, "reasoning"), add(card, "text"), add(card, "note", `${model.root} …`)];
  const notes = [model.root, ...(model.chat ? [] : ["continues the text"])];
  try {
    for await (const { choices: [choice], usage } of chunks(await request(model, history, question, signal))) {
      const { content, reasoning_content: thought } = choice?.delta ?? {};
      answer.started = true;
      if (thought) keepInView(() => reasoning.append(reasoning.firstChild ? thought : thought.trimStart()));
      if (content) keepInView(() => text.append(content));
      if (content) answer.tokens += 1; // an estimate, which the next prompt's count corrects
      if (choice?.finish_reason === "length") notes.push("cut at the limit");
      if (usage) notes.push(countTokens(usage.completion_tokens));
      if (usage) answer.tokens += Math.max(usage.prompt_tokens - tokensIn(history), 0);
    }
    if (!text.textContent.trim()) notes.push("empty answer");
  } catch (error) {
    if (signal.aborted) notes.push("stopped");
    else answer.error = error;
  }
  if (answer.error) {
    keepInView(() => {
      add(card, "error", explain(answer.error, model));
      add(card, "retry", "Try again", "button").onclick = () => canAsk() && run(() => writeAnswer(turn, side, card));
      card.append(note);
    });
  } else {
    if (model.chat) answer.messages = [question, { role: "assistant", content: text.textContent }];
    if (history.length < earlierTurns) notes.push("oldest turns forgotten");
    if (history.some((earlier) => earlier.model.root !== model.root)) notes.push("read another model's answers");
  }
  keepInView(() => (note.textContent = notes.join(" · ")));
  return answer;
}

function canAsk() {
  const invalid = [...edited].find((input) => !input.checkValidity());
  if (invalid) {
    $("settings").open = true;
    return invalid.reportValidity();
  }
  $($("unlock").hidden ? "question" : "key").focus();
  return !running && models.size > 0;
}

async function run(work) {
  running = new AbortController();
  notify("");
  showButtons();
  const answers = [await work()].flat();
  running = null;
  showButtons();
  if (answers.some((answer) => answer.error)) await refresh(); // it may be gone, locked, or have other models
}

// A question that no model began to answer goes back into the box, unless the user is typing the next one there.
function takeBackIfRefused(turn) {
  if ($("question").value || !turn.answers.every((answer) => answer.error && !answer.started)) return;
  turns = turns.filter((other) => other !== turn);
  turn.element.remove();
  $("question").value = turn.question;
  offline = turn.answers.some(({ error }) => isUnreachable(error));
  const problems = turn.answers.filter(({ error }) => error.status !== 401); // the key has a form of its own
  notify([...new Set(problems.map(({ error, model }) => explain(error, model)))].join("\n"), { canResend: true });
}

function send() {
  const question = $("question").value.trim();
  if (!canAsk() || !question) return;
  const turn = { question, element: add($("log"), "turn"), answers: [] };
  turns.push(turn);
  $("question").value = "";
  add(turn.element, "question", question);
  const row = add(turn.element, "columns");
  run(async () => {
    const sides = $("compare").checked ? [0, 1] : [0];
    const answers = Promise.all(sides.map((side) => writeAnswer(turn, side, add(row, "answer"))));
    $("log").scrollTop = $("log").scrollHeight;
    await answers;
    takeBackIfRefused(turn);
    return turn.answers;
  });
}

function stop() {
  running?.abort();
  $("question").focus();
}

$("question").addEventListener("keydown", (event) => {
  // While pinyin is being composed, Enter belongs to the input method. Safari marks that by keyCode alone.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
});
$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  refresh({ keyIsNew: true });
});
$("resend").addEventListener("click", send);
$("stop").addEventListener("click", stop);
$("clear").addEventListener("click", () => {
  stop();
  turns = [];
  $("log").replaceChildren();
  if (!offline) notify("");
});
$("compare").addEventListener("change", () => ($("right").hidden = !$("compare").checked));
$("left").addEventListener("change", showSettings);
for (const input of settings) {
  input.addEventListener("input", () => edited.add(input));
  input.addEventListener("blur", () => {
    if (!input.value) edited.delete(input); // an emptied field goes back to the server's value
    showSettings();
  });
}
notify("");
document.addEventListener("visibilitychange", () => document.hidden || refresh());
poll();
