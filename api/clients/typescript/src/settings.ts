// A client's settings, from its options and the environment.

import { ConfigurationError } from "./errors.js";

export interface ClientOptions {
  /** The server's address. The default is `SPACELET_URL`. */
  url?: string;
  /** The default is `SPACELET_API_KEY`. */
  apiKey?: string;
  /** Certificates in PEM to trust for an `https` address, instead of Node's own. */
  ca?: string;
  /** Retries begin within this long of a first failure. The default is 30, and 0 turns them off. */
  retrySeconds?: number;
}

export interface Settings {
  /** With no slash at the end. */
  url: string;
  apiKey: string;
  ca: string | undefined;
  retrySeconds: number;
}

function checkedUrl(text: string | undefined): string {
  if (!text) {
    throw new ConfigurationError(
      "no server is named: start one with `spacelet serve`, and set SPACELET_URL to its address " +
        "or pass `url` to `new Client`",
    );
  }
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (url?.protocol !== "http:" && url?.protocol !== "https:") {
    throw new ConfigurationError("the server's address must be a URL with http:// or https://");
  }
  if (url.username || url.password || url.search || url.hash) {
    throw new ConfigurationError("the server's address can't have a login, a query or a fragment");
  }
  return url.origin + url.pathname.replace(/\/+$/, "");
}

function checkedKey(text: string | undefined): string {
  const key = text?.trim();
  if (!key) {
    throw new ConfigurationError(
      "no API key is given: set SPACELET_API_KEY, or pass `apiKey` to `new Client`",
    );
  }
  if (!/^[ -~]+$/.test(key)) {
    throw new ConfigurationError("the API key has a character that is not printable ASCII");
  }
  return key;
}

export function readSettings(options: ClientOptions): Settings {
  const { url, apiKey, ca, retrySeconds = 30, ...others } = options;
  // A misspelt `url` would otherwise send work to the environment's server.
  const [unknown] = Object.keys(others);
  if (unknown) throw new ConfigurationError(`a client has no option named ${unknown}`);
  if (!(retrySeconds >= 0)) {
    throw new ConfigurationError(`retrySeconds must be 0 or more, not ${retrySeconds}`);
  }
  return {
    url: checkedUrl(url ?? process.env.SPACELET_URL),
    apiKey: checkedKey(apiKey ?? process.env.SPACELET_API_KEY),
    ca,
    retrySeconds,
  };
}
