// Whatever a person or a model wrote enters the page as text nodes, never as HTML.

const $ = (id) => document.getElementById(id);
const sides = [$("left"), $("right")].map((select) => ({ select, history: [] }));
let models = new Map();
let running = null; // the AbortController of the question being answered

function add(parent, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement("div"), { className, textContent: text }));
}

// The key stays in its field: it is not stored, and is gone with the tab.
async function call(path, init = {}) {
  const key = $("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/${path}`, { ...init, headers });
  if (response.ok) return response;
  if (response.status === 401) $("unlock").hidden = false;
  const { error } = await response.json().catch(() => ({ error: { message: response.statusText } }));
  throw Object.assign(new Error(error.message), { code: error.code });
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection was lost");
}

async function loadModels() {
  try {
    const { data } = await (await call("models")).json();
    models = new Map(data.map((model) => [model.root, model])); // the default is first, and under its real name
    const names = [...models.keys()];
    for (const { select } of sides) select.replaceChildren(...names.map((name) => new Option(name)));
    $("right").value = names.slice(1).find((name) => !name.endsWith("-best")) ?? names[0];
    $("unlock").hidden = $("problem").hidden = true;
    $("send").disabled = !names.length;
  } catch (error) {
    Object.assign($("problem"), { textContent: error.message, hidden: false });
  }
}

const numberIn = (id) => ($(id).value === "" ? null : Number($(id).value)); // null: the server's default
const tokensIn = (exchanges) => exchanges.reduce((sum, exchange) => sum + exchange.tokens, 0);

// Forget the oldest exchanges until half of the context is free, and more if the question still does not fit.
// `history` ends up as what was sent.
async function request(model, history, question, signal) {
  const settings = { temperature: numberIn("temperature"), max_tokens: numberIn("limit") };
  while (tokensIn(history) > model.max_model_len / 2) history.shift();
  for (;;) {
    const messages = [...history.flatMap((exchange) => exchange.messages), question];
    const body = { model: model.root, messages, ...settings, stream: true, stream_options: { include_usage: true } };
    try {
      return await call("chat/completions", { method: "POST", body: JSON.stringify(body), signal });
    } catch (error) {
      if (error.code !== "context_length_exceeded" || !history.shift()) throw error;
    }
  }
}

async function answer(side, content, card, signal) {
  const model = models.get(side.select.value);
  const [text, note] = [add(card, "text"), add(card, "note", `${model.root} …`)];
  const [question, history] = [{ role: "user", content }, [...side.history]];
  const notes = [model.root, ...(model.chat ? [] : ["continues the text"])];
  try {
    for await (const { choices: [choice], usage } of chunks(await request(model, history, question, signal))) {
      keepInView(() => text.append(choice?.delta.content ?? ""));
      if (choice?.finish_reason === "length") notes.push("cut at the limit");
      if (!usage) continue;
      notes.push(`${usage.completion_tokens} tokens`);
      if (history.length < side.history.length) notes.push("oldest turns forgotten");
      if (model.chat && text.textContent.trim() && !signal.aborted) {
        const messages = [question, { role: "assistant", content: text.textContent }];
        side.history = [...history, { messages, tokens: usage.total_tokens - tokensIn(history) }];
      }
    }
  } catch (error) {
    if (signal.aborted) notes.push("stopped");
    else keepInView(() => note.before(add(card, "error", error.message)));
  }
  keepInView(() => (note.textContent = notes.join(" · ")));
}

// Follow the answer, unless the reader has scrolled up.
function keepInView(change) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

async function send() {
  const content = $("question").value.trim();
  if (!content || running || $("send").disabled) return;
  $("question").value = "";
  $("send").textContent = "Stop";
  running = new AbortController();
  add($("log"), "question", content);
  const row = add($("log"), "columns");
  const shown = sides.filter(({ select }) => !select.hidden);
  const answers = shown.map((side) => answer(side, content, add(row, "answer"), running.signal));
  $("log").scrollTop = $("log").scrollHeight;
  await Promise.all(answers);
  running = null;
  $("send").textContent = "Send";
}

function newChat() {
  running?.abort();
  for (const side of sides) side.history = [];
  $("right").hidden = !$("compare").checked;
  $("log").replaceChildren();
}

$("question").addEventListener("keydown", (event) => {
  // While pinyin is being composed, Enter belongs to the input method. Safari marks that by keyCode alone.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
});
$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  loadModels();
});
$("clear").addEventListener("click", newChat);
// A fair comparison starts both sides from the same history, and no model should inherit another's answers.
for (const id of ["compare", "left", "right"]) $(id).addEventListener("change", newChat);
newChat();
loadModels();
