// Named directories on the server, which sandboxes and runs can mount.

import { type Content, readAll } from "./http.js";
import type { VolumeFileInfo, VolumeInfo } from "./models.js";
import type { CallOptions } from "./options.js";
import type { Session } from "./session.js";

/** A path starts at the top of the volume. */
export class VolumeFiles {
  readonly #session: Session;
  readonly #volume: string;

  constructor(session: Session, volume: string) {
    this.#session = session;
    this.#volume = volume;
  }

  #at(path: string, { signal }: CallOptions = {}) {
    return { path: { volume: this.#volume }, query: { path }, signal };
  }

  /** For a file of up to 256 MiB. */
  read(path: string, options?: CallOptions): Promise<Buffer> {
    return readAll(this.readChunks(path, options));
  }

  async readText(path: string, options?: CallOptions): Promise<string> {
    return (await this.read(path, options)).toString();
  }

  /** For a file of any size. */
  readChunks(path: string, options?: CallOptions): AsyncGenerator<Buffer, void> {
    return this.#session.chunks("read_volume_file", this.#at(path, options));
  }

  /** Writes a file whole or not at all, and makes its parents. */
  write(path: string, content: Content, options?: CallOptions): Promise<VolumeFileInfo> {
    return this.#session.call("write_volume_file", { ...this.#at(path, options), content });
  }

  info(path: string, options?: CallOptions): Promise<VolumeFileInfo> {
    return this.#session.call("get_volume_file_info", this.#at(path, options));
  }

  list(path = "/", options?: CallOptions): AsyncGenerator<VolumeFileInfo, void> {
    return this.#session.pages("list_volume_folder", this.#at(path, options));
  }

  async makeFolder(path: string, options?: CallOptions): Promise<void> {
    await this.#session.call("make_volume_folder", this.#at(path, options));
  }

  /** Removes a file, a link, or a directory with its contents. */
  async remove(path: string, options?: CallOptions): Promise<void> {
    await this.#session.call("remove_volume_file", this.#at(path, options));
  }
}

export class Volumes {
  readonly #session: Session;

  constructor(session: Session) {
    this.#session = session;
  }

  create(name: string, { signal }: CallOptions = {}): Promise<VolumeInfo> {
    return this.#session.call("create_volume", { json: { name }, signal });
  }

  list({ signal }: CallOptions = {}): AsyncGenerator<VolumeInfo, void> {
    return this.#session.pages("list_volumes", { signal });
  }

  get(name: string, { signal }: CallOptions = {}): Promise<VolumeInfo> {
    return this.#session.call("get_volume", { path: { volume: name }, signal });
  }

  files(name: string): VolumeFiles {
    return new VolumeFiles(this.#session, name);
  }

  /** Deletes it with its files. The server refuses while anything has it mounted. */
  async remove(name: string, { signal }: CallOptions = {}): Promise<void> {
    await this.#session.call("remove_volume", { path: { volume: name }, signal });
  }
}
