// Signing in and out.

import { call, post, session } from "../core/api.js";
import { h, patch, problem } from "../core/dom.js";
import { currentRoute, keepQuery } from "../core/route.js";
import { field } from "../parts/widgets.js";

async function signIn(given) {
  const reply = await (await post("/ui/sign-in", given)).json();
  if (reply.token) session.keep(reply);
}

/** Trades the ticket that `runyard ui` has put into the address, if there is one. Returns why that was refused. */
export async function useTicket() {
  const { query } = currentRoute();
  if (!query.has("ticket")) return null;
  const refusal = await signIn(query.get("ticket")).catch((error) => error);
  if (refusal?.isTransient) throw refusal;
  query.delete("ticket");
  keepQuery(query);
  return refusal ?? null;
}

/** A token that somebody pasted may be in use elsewhere, so only the page's own is revoked. */
export async function signOut() {
  const { id } = session.stored;
  if (id) await call("People/RevokeToken", { id, signs_out: true }).catch(() => {});
  session.keep({});
  session.announce();
}

export function signInView(refusal) {
  const failure = h("div", {}, refusal && problem(refusal));
  const submit = (event) => {
    event.preventDefault();
    signIn(new FormData(event.target).get("token")).then(session.announce, ({ message }) =>
      patch(failure, problem({ message })),
    );
  };
  return h(
    "form",
    { class: "panel sign-in", onsubmit: submit },
    h("h1", {}, "Sign in"),
    h("p", {}, "Run ", h("code", {}, "runyard ui"), " in a terminal, and this page opens signed in."),
    field(
      "Or paste a token or a login",
      h("input", { type: "password", name: "token", required: true, autocomplete: "off" }),
      ["An admin makes one with ", h("code", {}, "runyard token create"), "."],
    ),
    failure,
    h("button", { class: "primary" }, "Sign in"),
  );
}
