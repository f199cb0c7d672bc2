// Two chats side by side. Each model sees its own earlier answers. Their text only ever becomes textContent.
"use strict";

const form = document.getElementById("chat");
const field = form.elements.question;
const list = document.getElementById("turns");
const storeKey = `chat ${location.pathname}`;
let turns = JSON.parse(sessionStorage.getItem(storeKey) ?? "[]");

function showTurn(turn) {
  const view = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  view.querySelector(".asked").textContent = turn.question;
  for (const reply of all(".reply", view)) reply.querySelector(".text").textContent = turn[reply.dataset.model] ?? "";
  list.append(view); // only in the page does its link have an address
  for (const link of all("a", view)) link.search = new URLSearchParams({ prompt: turn.question });
  return view;
}

function messagesFor(model, question) {
  const earlier = turns.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn[model] },
  ]);
  return [...earlier, { role: "user", content: question }];
}

async function* pieces(model, question) {
  const body = JSON.stringify({ model, messages: messagesFor(model, question) });
  const response = await fetch(form.action, { method: "POST", headers: { "Content-Type": "application/json" }, body });
  if (response.status === 413) throw new Error("This chat has grown too long.\nStart a new one.");
  if (!response.ok) throw new TypeError();
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const reply of lines.map((line) => JSON.parse(line))) {
      if (reply.error) throw new Error(reply.error);
      yield reply.text;
    }
  }
}

async function answer(turn, view) {
  for (const reply of all(".reply", view)) {
    const text = reply.querySelector(".text");
    reply.querySelector("h3").classList.add("busy");
    for await (const piece of pieces(reply.dataset.model, turn.question)) text.append(piece);
    reply.querySelector("h3").classList.remove("busy");
    turn[reply.dataset.model] = text.textContent = text.textContent.trim();
  }
}

function showError(error) {
  const notice = document.getElementById("chat-error");
  const gone = "Shoestring does not answer.\nStart it again, and open the address that it prints.";
  const [cause, ...fix] = (error instanceof TypeError ? gone : (error?.message ?? "")).split("\n");
  notice.hidden = !error;
  notice.firstElementChild.textContent = cause.charAt(0).toUpperCase() + cause.slice(1);
  notice.lastElementChild.textContent = fix.join("\n");
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const turn = { question: field.value.trim() };
  if (!turn.question || form.ariaBusy === "true") return;
  form.ariaBusy = list.ariaBusy = "true";
  showError(null);
  field.value = "";
  const view = showTurn(turn);
  form.scrollIntoView({ block: "nearest" });
  try {
    await answer(turn, view);
    turns.push(turn);
    sessionStorage.setItem(storeKey, JSON.stringify(turns));
    if (!field.value) forgetDrafts(form);
  } catch (error) {
    view.remove();
    field.value ||= turn.question;
    showError(error);
  }
  form.ariaBusy = list.ariaBusy = "false";
  form.scrollIntoView({ block: "nearest" });
});

field.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});

document.getElementById("new-chat").addEventListener("click", () => {
  if (form.ariaBusy === "true") return;
  turns = [];
  sessionStorage.removeItem(storeKey);
  list.replaceChildren();
  field.focus();
});

turns.forEach(showTurn);
