// A sandbox's files.

import { undoIfAborted } from "./abort.js";
import { NotFoundError } from "./errors.js";
import { type Content, readAll } from "./http.js";
import type { FileInfo } from "./models.js";
import type { CallOptions } from "./options.js";
import type { Session } from "./session.js";
import { Watch } from "./watch.js";

export interface FileOptions extends CallOptions {
  /** The account whose rights apply, and at whose home a relative path starts. */
  user?: string;
}

export class Files {
  readonly #session: Session;
  readonly #path: { sandbox: string };

  constructor(session: Session, sandbox: string) {
    this.#session = session;
    this.#path = { sandbox };
  }

  #at(path: string, { user, signal }: FileOptions = {}) {
    return { path: this.#path, query: { path, user }, signal };
  }

  /** For a file of up to 256 MiB. */
  read(path: string, options?: FileOptions): Promise<Buffer> {
    return readAll(this.readChunks(path, options));
  }

  async readText(path: string, options?: FileOptions): Promise<string> {
    return (await this.read(path, options)).toString();
  }

  /** For a file of any size. */
  readChunks(path: string, options?: FileOptions): AsyncGenerator<Buffer, void> {
    return this.#session.chunks("read_file", this.#at(path, options));
  }

  /** Writes a file whole or not at all, and makes its parents. */
  write(path: string, content: Content, options?: FileOptions): Promise<FileInfo> {
    return this.#session.call("write_file", { ...this.#at(path, options), content });
  }

  /** It doesn't follow a link at the path. */
  info(path: string, options?: FileOptions): Promise<FileInfo> {
    return this.#session.call("get_file_info", this.#at(path, options));
  }

  async exists(path: string, options?: FileOptions): Promise<boolean> {
    try {
      await this.info(path, options);
      return true;
    } catch (error) {
      if (!(error instanceof NotFoundError)) throw error;
      // The same code may mean that the sandbox is gone, in which case this throws.
      await this.#session.call("get_sandbox", { path: this.#path, signal: options?.signal });
      return false;
    }
  }

  list(path = ".", options?: FileOptions): AsyncGenerator<FileInfo, void> {
    return this.#session.pages("list_folder", this.#at(path, options));
  }

  /** It makes the parents too. */
  async makeFolder(path: string, options?: FileOptions): Promise<void> {
    await this.#session.call("make_folder", this.#at(path, options));
  }

  async move(from: string, to: string, { user, signal }: FileOptions = {}): Promise<void> {
    await this.#session.call("move_file", { path: this.#path, json: { from, to, user }, signal });
  }

  /** Removes a file, a link, or a directory with its contents. */
  async remove(path: string, options?: FileOptions): Promise<void> {
    await this.#session.call("remove_file", this.#at(path, options));
  }

  /** A directory as a tar archive. The guest controls its contents, so treat it as untrusted. */
  readArchive(path: string, options?: FileOptions): AsyncGenerator<Buffer, void> {
    return this.#session.chunks("download_folder", this.#at(path, options));
  }

  /** Unpacks an uncompressed tar archive into a directory. */
  async writeArchive(path: string, content: Content, options?: FileOptions): Promise<void> {
    await this.#session.call("upload_folder", { ...this.#at(path, options), content });
  }

  watch(path: string, options: FileOptions & { recursive?: boolean } = {}): Promise<Watch> {
    const { signal, ...fields } = options;
    const call = { path: this.#path, json: { ...fields, path } };
    return undoIfAborted(
      signal,
      async (signals) => {
        const { id } = await this.#session.call("watch_folder", { ...call, ...signals });
        return new Watch(this.#session, this.#path.sandbox, id);
      },
      (watch, signal) => watch.stop({ signal }),
    );
  }
}
