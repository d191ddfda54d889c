// What the client throws: a class for each of the server's problem codes, and two of its own.

import type { components } from "./schema.js";

type ProblemCode = components["schemas"]["ProblemCode"];

/** The base class of the client's errors. */
export class SpaceletError extends Error {
  override name = this.constructor.name;
}

/** The server's address, the key or another setting is missing or malformed. */
export class ConfigurationError extends SpaceletError {}

/** The server could not be reached, or its response was cut off or unreadable. */
export class ConnectionFailedError extends SpaceletError {}

/** What the server says about a request that it refused or could not carry out. */
export interface ProblemDetails {
  status: number;
  /** The cause, for people. */
  detail: string;
  /** Missing if a proxy answered instead of the server. */
  code?: string;
  retryAfterSeconds?: number;
}

/** An error from the server. A code that this release doesn't know has no subclass. */
export class ProblemError extends SpaceletError {
  readonly status: number;
  readonly detail: string;
  readonly code: ProblemCode | (string & {}) | undefined;
  /** How long the server asked the client to wait. */
  readonly retryAfterSeconds: number | undefined;

  constructor(problem: ProblemDetails) {
    super(problem.detail);
    this.status = problem.status;
    this.detail = problem.detail;
    this.code = problem.code;
    this.retryAfterSeconds = problem.retryAfterSeconds;
  }
}

/** The request is invalid, or the guest can't carry it out. */
export class InvalidError extends ProblemError {}
/** The key is missing, wrong or revoked. */
export class UnauthorizedError extends ProblemError {}
/** The key, or the guest's user, lacks permission. */
export class ForbiddenError extends ProblemError {}
/** The resource doesn't exist, or belongs to another key. */
export class NotFoundError extends ProblemError {}
/** The path doesn't support the method. */
export class MethodNotAllowedError extends ProblemError {}
/** The request conflicts with the current state. */
export class ConflictError extends ProblemError {}
/** The sandbox is paused. */
export class PausedError extends ProblemError {}
/** The sandbox's guest has ended. */
export class LostError extends ProblemError {}
/** The request's body is over the server's limit. */
export class TooLargeError extends ProblemError {}
/** The sandbox's disk, or a volume, has no room. */
export class DiskFullError extends ProblemError {}
/** A limit or a quota is reached. */
export class BusyError extends ProblemError {}
/** Nothing answers on that port of the guest. */
export class PortClosedError extends ProblemError {}
/** The server is stopping. */
export class UnavailableError extends ProblemError {}
/** The server failed. */
export class InternalError extends ProblemError {}

const ERROR_CLASSES: Record<ProblemCode, typeof ProblemError> = {
  invalid: InvalidError,
  unauthorized: UnauthorizedError,
  forbidden: ForbiddenError,
  not_found: NotFoundError,
  method_not_allowed: MethodNotAllowedError,
  conflict: ConflictError,
  paused: PausedError,
  lost: LostError,
  too_large: TooLargeError,
  disk_full: DiskFullError,
  busy: BusyError,
  port_closed: PortClosedError,
  unavailable: UnavailableError,
  internal: InternalError,
};

export function errorFromProblem(problem: ProblemDetails): ProblemError {
  const { code = "" } = problem;
  const isKnown = Object.hasOwn(ERROR_CLASSES, code);
  return new (isKnown ? ERROR_CLASSES[code as ProblemCode] : ProblemError)(problem);
}
