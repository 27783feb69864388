// The certified oidc-provider, set up to behave like Okta or like Dex. Its pages load nothing from elsewhere.
//
// Whoever types NAME is NAME@example.com, in the group SRE. `crowd` is in 1,000 groups, and `loner` in none.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

/** @type {{ port: number, like: "okta" | "dex", secret: string, redirects: string[] }} */
const { port, like, secret, redirects } = JSON.parse(process.env.SETTINGS ?? "");
const DEVICE = "urn:ietf:params:oauth:grant-type:device_code";

/** @param {string} body */
const page = (body) => `<!doctype html><title>Provider</title>${body}`;

/** @param {string} name */
function groupsOf(name) {
  if (name === "loner") return like === "dex" ? undefined : [];
  const more = Array.from({ length: name === "crowd" ? 999 : 0 }, (_, index) => `A team with a long name ${index}`);
  return [...more, "SRE"];
}

const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [
    {
      client_id: "limen",
      client_secret: secret,
      redirect_uris: redirects,
      // Okta announces the device flow, and does not let a web application use it.
      grant_types: like === "dex" ? ["authorization_code", DEVICE] : ["authorization_code"],
    },
  ],
  jwks: { keys: [{ ...key, kid: randomUUID() }] },
  cookies: { keys: [randomUUID()] },
  pkce: { required: () => true },
  claims: { email: ["email", "email_verified"], groups: ["groups"] },
  // Okta keeps these claims for userinfo. Dex puts them in the ID token.
  conformIdTokenClaims: like === "okta",
  findAccount: (_, name) => ({
    accountId: name,
    claims: () => ({ sub: name, email: `${name}@example.com`, email_verified: true, groups: groupsOf(name) }),
  }),
  renderError: (context, out) => {
    context.body = JSON.stringify(out);
  },
  features: {
    devInteractions: { enabled: false },
    rpInitiatedLogout: { enabled: false },
    deviceFlow: {
      enabled: true,
      userCodeInputSource: (context, form) => {
        context.body = page(`${form}<button id="code" form="op.deviceInputForm">Next</button>`);
      },
      userCodeConfirmSource: (context, form) => {
        context.body = page(`${form}<button id="confirm" form="op.deviceConfirmForm">Confirm</button>`);
      },
      successSource: (context) => {
        context.body = page("The device is logged in.");
      },
    },
  },
});

const serveProtocol = provider.callback();
createServer(async (request, response) => {
  if (!request.url?.startsWith("/interaction/")) return serveProtocol(request, response);
  const accountId = new URLSearchParams(await text(request)).get("name");
  if (!accountId) {
    response.setHeader("content-type", "text/html");
    return response.end(page('<form method="post"><input name="name"><button id="login">Log in</button></form>'));
  }
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId, clientId: "limen" });
  grant.addOIDCScope(String(params.scope));
  const consent = { grantId: await grant.save() };
  return provider.interactionFinished(request, response, { login: { accountId }, consent });
}).listen(port, "127.0.0.1", () => console.log("listening"));
