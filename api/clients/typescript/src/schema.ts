// Generated from docs/openapi.json, with fields in camelCase. Don't edit it, but run:
// npm run generate --prefix api/clients/typescript

export interface components {
    schemas: {
        AuditEvent: {
            address?: string | null;
            /** Format: int64 */
            bytesReceived: number;
            /** Format: int64 */
            bytesSent: number;
            /** Format: int64 */
            connection: number;
            destination: string;
            /**
             * Format: int64
             * @description How many denials before this one were left out, for coming too fast.
             */
            dropped: number;
            /** Format: int64 */
            durationMs: number;
            /** @description `allow`, `request`, `deny`, `fail` or `close`. */
            event: string;
            /**
             * Format: int64
             * @description Counts from 1, and serves as a cursor. A gap means that older events were dropped.
             */
            number: number;
            reason?: string | null;
            /** @description An HTTP request's method and path. */
            request?: string | null;
            rule?: string | null;
            /**
             * Format: int64
             * @description Milliseconds since the Unix epoch.
             */
            timeMs: number;
        };
        /** @description One line of a batch's stream. */
        BatchLine: (components["schemas"]["RunResult"] & {
            index: number;
        } & {
            /** @enum {string} */
            type: "result";
        }) | (components["schemas"]["Problem"] & {
            index?: number | null;
        } & {
            /** @enum {string} */
            type: "problem";
        }) | {
            /** @enum {string} */
            type: "done";
        };
        BatchRequest: {
            /**
             * Format: int32
             * @description How many run at once, within the key's limits. The default is the number of the server's CPUs.
             */
            concurrency?: number | null;
            /** @description Any fields of `RunRequest`, for all the runs. */
            defaults?: Record<string, never>;
            /** @description Any fields of `RunRequest`, for each run. They replace the defaults, but `env`, `files`, `files_base64` and `policy` are merged with them by name. */
            runs: Record<string, never>[];
        };
        /**
         * Format: binary
         * @description Any bytes.
         */
        Binary: string;
        Build: {
            /** Format: date-time */
            createdAt: string;
            /** @description Why it failed. */
            error?: string | null;
            id: string;
            state: components["schemas"]["BuildState"];
            template: string;
        };
        BuildFile: {
            contentBase64: string;
            executable?: boolean;
            /** @description Relative, with no `..`. */
            path: string;
        };
        BuildRequest: {
            /** @description Values for the Dockerfile's `ARG`s. */
            args?: {
                [key: string]: string;
            };
            /**
             * Format: int32
             * @description This and the next two are the default size of its sandboxes.
             */
            cpus?: number | null;
            credentials?: components["schemas"]["Credentials"] | null;
            /** Format: int64 */
            diskBytes?: number | null;
            /** @description The text of a Dockerfile, in place of `recipe`. */
            dockerfile?: string | null;
            /** @description What the recipe may copy. */
            files?: components["schemas"]["BuildFile"][];
            /** @description A template, a registry's image, or an archive among `files`. It overrides the recipe's. */
            from?: string | null;
            /** Format: int64 */
            memoryBytes?: number | null;
            /** @description Whether to run every step anew. */
            noCache?: boolean;
            /** @description Lets steps reach only the recipe's indexes and `allow` rules, and not all that the key's ceiling allows. */
            onlyAllowed?: boolean;
            /** @description The text of a TOML recipe. */
            recipe?: string | null;
            /** @description Values for `RUN --mount=type=secret`, by id. */
            secrets?: {
                [key: string]: string;
            };
            /** @description The Dockerfile's stage to build. The default is the last. */
            target?: string | null;
        };
        /** @enum {string} */
        BuildState: "queued" | "running" | "succeeded" | "failed" | "cancelled";
        BuiltTemplate: components["schemas"]["Template"] & {
            /** @description The last 1,000 lines of its steps and their output. */
            log: string[];
        };
        /** @description What a cell raised. */
        CellError: {
            name: string;
            traceback: string;
            value: string;
        };
        CellRequest: {
            /** @description Up to 512 KiB. */
            code: string;
            /** @description Variables for as long as the cell runs. */
            env?: {
                [key: string]: string;
            };
            timeoutSeconds?: components["schemas"]["Seconds"] | null;
        };
        CellResult: {
            denied: components["schemas"]["Denial"][];
            /** @description What it displayed, such as charts. */
            displays: components["schemas"]["Forms"][];
            error?: components["schemas"]["CellError"] | null;
            /** Format: int64 */
            id: number;
            /**
             * Format: int64
             * @description Which of its interpreter's cells it was, unless it never began.
             */
            number?: number | null;
            status: components["schemas"]["CellStatus"];
            stderr: string;
            stdout: string;
            /** @description Whether any of that is incomplete. */
            truncated: boolean;
            value?: components["schemas"]["Forms"] | null;
        };
        /**
         * @description After `interpreter_died`, the context needs a restart.
         * @enum {string}
         */
        CellStatus: "succeeded" | "failed" | "interrupted" | "timed_out" | "interpreter_died";
        /** @enum {string} */
        Change: "created" | "written" | "removed" | "moved_away" | "attributes_changed";
        Context: {
            /** @description If not, it needs a restart. */
            alive: boolean;
            folder: string;
            /** Format: int64 */
            id: number;
            language: components["schemas"]["Language"];
            user: string;
        };
        ContextRequest: {
            /** @default {} */
            env?: {
                [key: string]: string;
            };
            /**
             * @description The default is that account's home.
             * @default null
             */
            folder?: string | null;
            /** @default python */
            language?: components["schemas"]["Language"];
            /**
             * @description The default is `user`.
             * @default null
             */
            user?: string | null;
        };
        Credentials: {
            password: string;
            user: string;
        };
        /** @description Something that the network policy refused, or that could not be reached. */
        Denial: {
            /** Format: int64 */
            count: number;
            destination: string;
            /** @description The flag of `spacelet run` that would allow it. */
            flag?: string | null;
            reason: string;
            /** @description Set if the policy allowed it, and the connection failed. */
            unreachable: boolean;
        };
        /** @description How a program ended. */
        Ending: {
            /**
             * Format: int32
             * @description As a shell would give it: 128 plus a signal's number, 124 for a timeout, 125 for `failed`.
             */
            exitCode: number;
            status: components["schemas"]["Fate"];
        };
        Event: {
            /** Format: int64 */
            id: number;
            /** @enum {string} */
            type: "started";
        } | (components["schemas"]["Text"] & {
            /** @enum {string} */
            type: "stdout";
        }) | (components["schemas"]["Text"] & {
            /** @enum {string} */
            type: "stderr";
        }) | {
            /** @enum {string} */
            type: "missed";
        } | (components["schemas"]["Ending"] & {
            denied: components["schemas"]["Denial"][];
        } & {
            /** @enum {string} */
            type: "ended";
        }) | (components["schemas"]["RunResult"] & {
            /** @enum {string} */
            type: "result";
        }) | {
            /** Format: int64 */
            number: number;
            /** @enum {string} */
            type: "began";
        } | {
            forms: components["schemas"]["Forms"];
            /** @enum {string} */
            type: "display";
        } | {
            forms: components["schemas"]["Forms"];
            /** @enum {string} */
            type: "value";
        } | (components["schemas"]["CellError"] & {
            /** @enum {string} */
            type: "error";
        }) | {
            denied: components["schemas"]["Denial"][];
            status: components["schemas"]["CellStatus"];
            /** @enum {string} */
            type: "finished";
        } | {
            change: components["schemas"]["Change"];
            path: string;
            /** @enum {string} */
            type: "changed";
        } | {
            text: string;
            /** @enum {string} */
            type: "log";
        } | {
            /** @enum {string} */
            type: "built";
        } | (components["schemas"]["Problem"] & {
            /** @enum {string} */
            type: "problem";
        });
        ExecResult: components["schemas"]["Ending"] & components["schemas"]["Streams"] & {
            denied: components["schemas"]["Denial"][];
        };
        /**
         * @description `failed` means that Spacelet or the guest did, rather than the program.
         * @enum {string}
         */
        Fate: "exited" | "signaled" | "timed_out" | "cpu_timed_out" | "out_of_memory" | "failed";
        FileInfo: {
            group: string;
            kind: components["schemas"]["FileKind"];
            /**
             * Format: int32
             * @description The permission bits.
             */
            mode: number;
            /** Format: date-time */
            modifiedAt: string;
            owner: string;
            path: string;
            /** Format: int64 */
            size: number;
            /** @description Where a link points. */
            target?: string | null;
        };
        /** @enum {string} */
        FileKind: "file" | "folder" | "link" | "other";
        ForkRequest: {
            /**
             * Format: int32
             * @description The default is 1.
             */
            count?: number | null;
            timeoutSeconds?: components["schemas"]["Seconds"] | null;
        };
        Forks: {
            items: components["schemas"]["Sandbox"][];
        };
        /** @description A value by media type. `text/*`, JSON, XML and JavaScript are text, and all others base64. */
        Forms: {
            [key: string]: string;
        };
        Key: {
            admin: boolean;
            /** Format: date-time */
            createdAt: string;
            id: string;
            name: string;
            profile: string;
            /**
             * Format: int64
             * @description What its running sandboxes reserve of it.
             */
            reservedDiskBytes: number;
            /**
             * Format: date-time
             * @description Since when it has had no access.
             */
            revokedAt?: string | null;
            /**
             * Format: int64
             * @description What its saved sandboxes, snapshots and volumes take of the host's disk.
             */
            storedBytes: number;
            usage: components["schemas"]["KeyUsage"];
        };
        KeyChange: {
            /** @description Whether it may see and stop every key's sandboxes. */
            admin: boolean;
        };
        KeyRequest: {
            /** @description Lets it see and stop every key's sandboxes. */
            admin?: boolean;
            /** @description A note of whose it is. */
            name: string;
            /** @description The config's profile that holds its quotas and its policy. The default is `default`. */
            profile?: string | null;
        };
        /** @description Totals since the key was made. A VM counts by its size, for as long as it is admitted. */
        KeyUsage: {
            /**
             * Format: double
             * @description The same time, multiplied by their GiB of memory.
             */
            memoryGibSeconds: number;
            /**
             * Format: int64
             * @description Single runs, those of batches included.
             */
            runs: number;
            /**
             * Format: int64
             * @description Sandboxes that were created, forks included.
             */
            sandboxes: number;
            /**
             * Format: double
             * @description The time of all its VMs, those of builds included, multiplied by their CPUs.
             */
            vcpuSeconds: number;
        };
        /** @enum {string} */
        Language: "python" | "javascript" | "bash";
        /** @enum {string} */
        LifecycleChange: "created" | "paused" | "resumed" | "rolled_back" | "lost" | "removed";
        /** @description A change in the life of a sandbox. */
        LifecycleEvent: {
            change: components["schemas"]["LifecycleChange"];
            /** @description The id of the key that owns it. */
            key: string;
            /**
             * Format: int64
             * @description Where to follow from, in order to get just the events after this one.
             */
            position: number;
            /** @description Why it is lost. */
            reason?: string | null;
            /** @description The sandbox's id. */
            sandbox: string;
            /** @description The template or the snapshot, as its request named it. */
            template: string;
            /** Format: date-time */
            time: string;
        };
        /** @description One line of a stream of lifecycle events, or the body of a webhook's request. */
        LifecycleLine: {
            /** Format: int64 */
            position: number;
            /** @enum {string} */
            type: "started";
        } | (components["schemas"]["LifecycleEvent"] & {
            /** @enum {string} */
            type: "sandbox";
        }) | {
            /** Format: int64 */
            position: number;
            /** @enum {string} */
            type: "missed";
        };
        /** @description A volume or a client's folder, at a path in the guest. It has exactly one of the two. */
        Mount: {
            /** @description The id under which a client serves a folder of its own machine. */
            clientFolder?: string | null;
            /** @description An absolute path in the guest. */
            path: string;
            /** @description The name of one of the key's volumes. */
            volume?: string | null;
            /** @description The default is false. */
            writable?: boolean;
        };
        MoveRequest: {
            from: string;
            to: string;
            user?: string | null;
        };
        NewKey: components["schemas"]["Key"] & {
            /** @description What requests send. It is shown only now. */
            secret: string;
        };
        NewWebhook: components["schemas"]["Webhook"] & {
            /** @description What its requests are signed with. It is shown only now. */
            secret: string;
        };
        /**
         * @description What happens to a sandbox when its timeout ends.
         * @enum {string}
         */
        OnTimeout: "remove" | "pause";
        OutputFile: {
            contentBase64: string;
            /** @description Relative to the working directory. */
            path: string;
        };
        /** @description The files that a run made or changed, and that match its `outputs`. */
        OutputFiles: {
            files: components["schemas"]["OutputFile"][];
            /** @description The first 100 that are left out, being past a limit or no plain, readable files. */
            skippedFiles: string[];
        };
        Page_AuditEvent: {
            items: {
                address?: string | null;
                /** Format: int64 */
                bytesReceived: number;
                /** Format: int64 */
                bytesSent: number;
                /** Format: int64 */
                connection: number;
                destination: string;
                /**
                 * Format: int64
                 * @description How many denials before this one were left out, for coming too fast.
                 */
                dropped: number;
                /** Format: int64 */
                durationMs: number;
                /** @description `allow`, `request`, `deny`, `fail` or `close`. */
                event: string;
                /**
                 * Format: int64
                 * @description Counts from 1, and serves as a cursor. A gap means that older events were dropped.
                 */
                number: number;
                reason?: string | null;
                /** @description An HTTP request's method and path. */
                request?: string | null;
                rule?: string | null;
                /**
                 * Format: int64
                 * @description Milliseconds since the Unix epoch.
                 */
                timeMs: number;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_Build: {
            items: {
                /** Format: date-time */
                createdAt: string;
                /** @description Why it failed. */
                error?: string | null;
                id: string;
                state: components["schemas"]["BuildState"];
                template: string;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_Context: {
            items: {
                /** @description If not, it needs a restart. */
                alive: boolean;
                folder: string;
                /** Format: int64 */
                id: number;
                language: components["schemas"]["Language"];
                user: string;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_FileInfo: {
            items: {
                group: string;
                kind: components["schemas"]["FileKind"];
                /**
                 * Format: int32
                 * @description The permission bits.
                 */
                mode: number;
                /** Format: date-time */
                modifiedAt: string;
                owner: string;
                path: string;
                /** Format: int64 */
                size: number;
                /** @description Where a link points. */
                target?: string | null;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_Key: {
            items: {
                admin: boolean;
                /** Format: date-time */
                createdAt: string;
                id: string;
                name: string;
                profile: string;
                /**
                 * Format: int64
                 * @description What its running sandboxes reserve of it.
                 */
                reservedDiskBytes: number;
                /**
                 * Format: date-time
                 * @description Since when it has had no access.
                 */
                revokedAt?: string | null;
                /**
                 * Format: int64
                 * @description What its saved sandboxes, snapshots and volumes take of the host's disk.
                 */
                storedBytes: number;
                usage: components["schemas"]["KeyUsage"];
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_ProcessInfo: {
            items: {
                command: string[];
                folder: string;
                /** Format: int64 */
                id: number;
                label?: string | null;
                /** Format: int32 */
                pid: number;
                user: string;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_Sandbox: {
            items: {
                autoResume: boolean;
                /** Format: int32 */
                cpus: number;
                /** Format: date-time */
                createdAt: string;
                /** Format: int64 */
                diskBytes: number;
                /**
                 * Format: date-time
                 * @description When a running one's timeout ends, or any other is removed.
                 */
                expiresAt?: string | null;
                id: string;
                /** Format: double */
                idleTimeoutSeconds?: number | null;
                /** Format: int64 */
                memoryBytes: number;
                metadata: {
                    [key: string]: string;
                };
                mounts: components["schemas"]["Mount"][];
                onTimeout: components["schemas"]["OnTimeout"];
                policy: components["schemas"]["PolicyInfo"];
                /** @description Why it is lost. */
                reason?: string | null;
                /** @description Whether `resume` with `recover` can boot on its disk, with no rollback. */
                recoverable: boolean;
                /** Format: double */
                retentionSeconds?: number | null;
                /**
                 * Format: date-time
                 * @description When its last save was made. A paused one continues from that, and a lost one can go back to it.
                 */
                savedAt?: string | null;
                state: components["schemas"]["State"];
                template: string;
                /** Format: double */
                timeoutSeconds: number;
                /** @description Opens its ports without a key, and nothing else. */
                token: string;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_SandboxSummary: {
            items: {
                /** Format: int32 */
                cpus: number;
                /** Format: date-time */
                createdAt: string;
                /** Format: int64 */
                diskBytes: number;
                /**
                 * Format: date-time
                 * @description When a running one's timeout ends, or any other is removed.
                 */
                expiresAt?: string | null;
                id: string;
                /** @description The id of the key that owns it. */
                key: string;
                /** Format: int64 */
                memoryBytes: number;
                metadata: {
                    [key: string]: string;
                };
                policy: components["schemas"]["PolicyInfo"];
                /** @description Why it is lost. */
                reason?: string | null;
                state: components["schemas"]["State"];
                template: string;
                usage?: components["schemas"]["Usage"] | null;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_Snapshot: {
            items: {
                /** Format: int32 */
                cpus: number;
                /** Format: date-time */
                createdAt: string;
                /** Format: int64 */
                diskBytes: number;
                id: string;
                /** Format: int64 */
                memoryBytes: number;
                /** @description Sandboxes that start from it get these too. Their files are not part of it. */
                mounts: components["schemas"]["Mount"][];
                name?: string | null;
                /** @description The id of the sandbox that it was taken of. */
                sandbox: string;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_Template: {
            items: {
                /** Format: int32 */
                cpus: number;
                /** Format: int64 */
                diskBytes: number;
                /** Format: int64 */
                memoryBytes: number;
                name: string;
                /** @description The ids of the other keys that may use it, or `*` for all. Only the first key is told. */
                sharedWith?: string[] | null;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_Volume: {
            items: {
                /** Format: date-time */
                createdAt: string;
                /** @description The id that E2B's calls use. */
                id: string;
                name: string;
                /**
                 * Format: int64
                 * @description What counts against the key's quota. In a list, it may include files that were deleted lately.
                 */
                storedBytes: number;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_VolumeFileInfo: {
            items: {
                kind: components["schemas"]["FileKind"];
                /**
                 * Format: int32
                 * @description The permission bits.
                 */
                mode: number;
                /** Format: date-time */
                modifiedAt: string;
                path: string;
                /** Format: int64 */
                size: number;
                /** @description Where a link points. */
                target?: string | null;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        Page_Webhook: {
            items: {
                /** Format: date-time */
                createdAt: string;
                id: string;
                /** @description Why the latest attempt failed, if it did. */
                lastError?: string | null;
                url: string;
            }[];
            /** @description The cursor for the next page, or null on the last. */
            next?: string | null;
        };
        /** @description Where a sandbox may connect, within its key's ceiling. */
        Policy: {
            /**
             * @description Rules such as `example.com` or `*.example.com:22`. Without this, the key's default.
             *     `*:*` stands for all that the ceiling allows.
             * @default null
             */
            allow?: string[] | null;
            /**
             * @description Rules that beat those.
             * @default []
             */
            deny?: string[];
            /**
             * @description Headers for the proxy to set, which the sandbox never sees.
             * @default []
             */
            secrets?: components["schemas"]["Secret"][];
        };
        /** @description A policy, without its secrets' values. */
        PolicyInfo: {
            allow: string[];
            deny: string[];
            secrets: components["schemas"]["SecretInfo"][];
        };
        /** @description An RFC 9457 problem document. */
        Problem: {
            code: components["schemas"]["ProblemCode"];
            /** @description The cause, for people. */
            detail: string;
            /** Format: int32 */
            status: number;
            /** @description The status's usual phrase. */
            title: string;
        };
        /**
         * @description The kind of a problem. Later releases may add kinds.
         * @enum {string}
         */
        ProblemCode: "invalid" | "unauthorized" | "forbidden" | "not_found" | "method_not_allowed" | "conflict" | "paused" | "lost" | "too_large" | "disk_full" | "busy" | "port_closed" | "unavailable" | "internal";
        Process: {
            ended?: components["schemas"]["Ending"] | null;
            /** Format: int64 */
            id: number;
            /**
             * Format: int32
             * @description Its number in the guest.
             */
            pid: number;
        };
        ProcessInfo: {
            command: string[];
            folder: string;
            /** Format: int64 */
            id: number;
            label?: string | null;
            /** Format: int32 */
            pid: number;
            user: string;
        };
        ProcessRequest: {
            /** @description The program and its arguments, such as `["bash", "-c", "ls | wc -l"]`. */
            command: string[];
            env?: {
                [key: string]: string;
            };
            /** @description The default is that account's home. */
            folder?: string | null;
            /** @description A note by which to know it in the list. */
            label?: string | null;
            /** @description Keeps standard input open for writing. */
            openInput?: boolean;
            terminal?: components["schemas"]["TerminalSize"] | null;
            timeoutSeconds?: components["schemas"]["Seconds"] | null;
            /** @description The default is `user`. */
            user?: string | null;
        };
        ResumeRequest: {
            /**
             * @description Boots anew on its files, with none of its processes or memory. It works on any CPU.
             *     A lost one boots on its disk as it was when its guest ended.
             */
            recover?: boolean;
            /** @description Takes a lost one back to its last save. All that it did after `saved_at` is discarded. */
            rollback?: boolean;
            timeoutSeconds?: components["schemas"]["Seconds"] | null;
        };
        RollbackRequest: {
            /** @description The id or name of a snapshot that was taken of this sandbox. The default is the latest. */
            snapshot?: string | null;
        };
        RunRequest: {
            args?: string[];
            /** @description Under 128 KiB. */
            code: string;
            cpuTimeoutSeconds?: components["schemas"]["Seconds"] | null;
            /**
             * Format: int32
             * @description This and the next two replace the template's, within the key's limits. The first use of a size is slow.
             */
            cpus?: number | null;
            /** Format: int64 */
            diskBytes?: number | null;
            env?: {
                [key: string]: string;
            };
            /** @description Text files to write first, by path. */
            files?: {
                [key: string]: string;
            };
            /** @description Other files to write first, by path. */
            filesBase64?: {
                [key: string]: string;
            };
            language?: components["schemas"]["Language"];
            /** Format: int64 */
            memoryBytes?: number | null;
            /** @description Up to 16, counting those that come with a snapshot. */
            mounts?: components["schemas"]["Mount"][];
            /**
             * Format: int64
             * @description The most that those files may hold together. The default is 8 MiB.
             */
            outputLimitBytes?: number | null;
            /** @description Up to 100 patterns, such as `*.png` or `out/**`. New and changed files in the working directory come back if they match one. */
            outputs?: string[];
            policy?: components["schemas"]["Policy"];
            /** @description Rewinds the sandbox afterwards, for this key's next run that asks the same. It has no effect with mounts. */
            rewind?: boolean;
            stdin?: string;
            /** @description In place of `stdin`, for bytes that are not text. */
            stdinBase64?: string | null;
            /**
             * Format: int64
             * @description The most that is kept of standard output, and of standard error. The default is 16 MiB.
             */
            streamLimitBytes?: number | null;
            /** @description A template's name, or a snapshot's id or name. The default is `base`. */
            template?: string | null;
            timeoutSeconds?: components["schemas"]["Seconds"] | null;
        };
        /** @description What a run came to. */
        RunResult: components["schemas"]["Ending"] & components["schemas"]["Streams"] & components["schemas"]["OutputFiles"] & {
            /** @description Only for `failed`: the end of a dead guest's console. */
            console?: string | null;
            denied: components["schemas"]["Denial"][];
            diskFull: boolean;
            /** @description Only for `failed`: the cause. */
            error?: string | null;
            /** @description Whether any process was killed for want of memory. */
            memoryRanOut: boolean;
            timings: components["schemas"]["Timings"];
            usage: components["schemas"]["RunUsage"];
        };
        /** @description What a program has used. Each is null if it is not known. */
        RunUsage: {
            /**
             * Format: double
             * @description The whole sandbox's, as the host measures it.
             */
            cpuSeconds?: number | null;
            /**
             * Format: int64
             * @description The most that the program's processes held at once, as the guest reports it.
             */
            peakMemoryBytes?: number | null;
        };
        Sandbox: {
            autoResume: boolean;
            /** Format: int32 */
            cpus: number;
            /** Format: date-time */
            createdAt: string;
            /** Format: int64 */
            diskBytes: number;
            /**
             * Format: date-time
             * @description When a running one's timeout ends, or any other is removed.
             */
            expiresAt?: string | null;
            id: string;
            /** Format: double */
            idleTimeoutSeconds?: number | null;
            /** Format: int64 */
            memoryBytes: number;
            metadata: {
                [key: string]: string;
            };
            mounts: components["schemas"]["Mount"][];
            onTimeout: components["schemas"]["OnTimeout"];
            policy: components["schemas"]["PolicyInfo"];
            /** @description Why it is lost. */
            reason?: string | null;
            /** @description Whether `resume` with `recover` can boot on its disk, with no rollback. */
            recoverable: boolean;
            /** Format: double */
            retentionSeconds?: number | null;
            /**
             * Format: date-time
             * @description When its last save was made. A paused one continues from that, and a lost one can go back to it.
             */
            savedAt?: string | null;
            state: components["schemas"]["State"];
            template: string;
            /** Format: double */
            timeoutSeconds: number;
            /** @description Opens its ports without a key, and nothing else. */
            token: string;
        };
        SandboxChange: {
            retentionSeconds?: components["schemas"]["Seconds"] | null;
            timeoutSeconds?: components["schemas"]["Seconds"] | null;
        };
        SandboxRequest: {
            /**
             * @description Have any request resume it when it is paused.
             * @default false
             */
            autoResume?: boolean;
            /**
             * Format: int32
             * @description This and the next two replace the template's, within the key's limits. The first use of a size is slow.
             * @default null
             */
            cpus?: number | null;
            /**
             * Format: int64
             * @default null
             */
            diskBytes?: number | null;
            /**
             * @description Starts the template's `ENTRYPOINT` and `CMD`, as a process with the label `entrypoint`.
             * @default false
             */
            entrypoint?: boolean;
            /**
             * @description Variables for every process and context.
             * @default {}
             */
            env?: {
                [key: string]: string;
            };
            /** @default null */
            idleTimeoutSeconds?: components["schemas"]["Seconds"] | null;
            /**
             * Format: int64
             * @default null
             */
            memoryBytes?: number | null;
            /**
             * @description Your own notes, up to 64 KiB.
             * @default {}
             */
            metadata?: {
                [key: string]: string;
            };
            /**
             * @description Up to 16, counting those that come with a snapshot.
             * @default []
             */
            mounts?: components["schemas"]["Mount"][];
            /** @default remove */
            onTimeout?: components["schemas"]["OnTimeout"];
            /**
             * @default {
             *       "allow": null,
             *       "deny": [],
             *       "secrets": []
             *     }
             */
            policy?: components["schemas"]["Policy"];
            /**
             * @description Opens its ports to clients without its token, if the key's profile allows that.
             * @default false
             */
            publicPorts?: boolean;
            /**
             * @description Boots anew on that snapshot's files, with none of its processes or memory. It works on any CPU.
             * @default false
             */
            recover?: boolean;
            /** @default null */
            retentionSeconds?: components["schemas"]["Seconds"] | null;
            /**
             * @description A template's name, or a snapshot's id or name. The default is `base`.
             * @default null
             */
            template?: string | null;
            /** @default null */
            timeoutSeconds?: components["schemas"]["Seconds"] | null;
        };
        /** @description Any key's sandbox, as an admin sees it. */
        SandboxSummary: {
            /** Format: int32 */
            cpus: number;
            /** Format: date-time */
            createdAt: string;
            /** Format: int64 */
            diskBytes: number;
            /**
             * Format: date-time
             * @description When a running one's timeout ends, or any other is removed.
             */
            expiresAt?: string | null;
            id: string;
            /** @description The id of the key that owns it. */
            key: string;
            /** Format: int64 */
            memoryBytes: number;
            metadata: {
                [key: string]: string;
            };
            policy: components["schemas"]["PolicyInfo"];
            /** @description Why it is lost. */
            reason?: string | null;
            state: components["schemas"]["State"];
            template: string;
            usage?: components["schemas"]["Usage"] | null;
        };
        /**
         * Format: double
         * @description A time in seconds.
         */
        Seconds: number;
        /** @description A header for HTTPS requests to one host, which still needs a rule that allows it. */
        Secret: {
            header: string;
            host: string;
            value: string;
        };
        SecretInfo: {
            header: string;
            host: string;
        };
        SignalRequest: {
            /** Format: int32 */
            signal: number;
        };
        Snapshot: {
            /** Format: int32 */
            cpus: number;
            /** Format: date-time */
            createdAt: string;
            /** Format: int64 */
            diskBytes: number;
            id: string;
            /** Format: int64 */
            memoryBytes: number;
            /** @description Sandboxes that start from it get these too. Their files are not part of it. */
            mounts: components["schemas"]["Mount"][];
            name?: string | null;
            /** @description The id of the sandbox that it was taken of. */
            sandbox: string;
        };
        SnapshotRequest: {
            /** @description Serves wherever the id does. An older snapshot loses it. */
            name?: string | null;
        };
        /**
         * @description A lost sandbox's guest has ended, or the server was killed while it ran.
         * @enum {string}
         */
        State: "running" | "paused" | "lost";
        /** @description One line of a stream. */
        StreamLine: components["schemas"]["Event"] & {
            /**
             * Format: int64
             * @description Where to follow from, in order to get just the lines after this one.
             */
            position?: number | null;
        };
        /** @description What a program wrote. */
        Streams: {
            stderr: string;
            /** @description The exact bytes, only if they are not UTF-8. */
            stderrBase64?: string | null;
            stdout: string;
            /** @description The exact bytes, only if they are not UTF-8. */
            stdoutBase64?: string | null;
            /** @description Whether output was dropped. */
            truncated: boolean;
        };
        Template: {
            /** Format: int32 */
            cpus: number;
            /** Format: int64 */
            diskBytes: number;
            /** Format: int64 */
            memoryBytes: number;
            name: string;
            /** @description The ids of the other keys that may use it, or `*` for all. Only the first key is told. */
            sharedWith?: string[] | null;
        };
        TemplateChange: {
            /** @description The ids of the keys that may use it from now on, or `*` for all. */
            sharedWith: string[];
        };
        TerminalSize: {
            /** Format: int32 */
            columns: number;
            /** Format: int32 */
            rows: number;
        };
        /** @description A piece of output, which never ends inside a character. */
        Text: {
            /** @description The exact bytes, only if they are not UTF-8. */
            base64?: string | null;
            text: string;
        };
        /** @description Each is counted from the start of the sandbox. */
        Timings: {
            /** @description `native`, `emulated` or `counted`. */
            clock: string;
            /** Format: double */
            firstReplyMs?: number | null;
            /** Format: double */
            firstResultMs?: number | null;
            /** Format: double */
            restoreMs?: number | null;
        };
        /** @description As the host measures it. Time and traffic count from the latest start or resume. */
        Usage: {
            /** Format: double */
            cpuSeconds: number;
            /** Format: int64 */
            diskBytes: number;
            /**
             * Format: int64
             * @description The pages that it has written.
             */
            memoryBytes: number;
            /** Format: int64 */
            receivedBytes: number;
            /** Format: int64 */
            sentBytes: number;
        };
        Volume: {
            /** Format: date-time */
            createdAt: string;
            /** @description The id that E2B's calls use. */
            id: string;
            name: string;
            /**
             * Format: int64
             * @description What counts against the key's quota. In a list, it may include files that were deleted lately.
             */
            storedBytes: number;
        };
        VolumeFileInfo: {
            kind: components["schemas"]["FileKind"];
            /**
             * Format: int32
             * @description The permission bits.
             */
            mode: number;
            /** Format: date-time */
            modifiedAt: string;
            path: string;
            /** Format: int64 */
            size: number;
            /** @description Where a link points. */
            target?: string | null;
        };
        VolumeRequest: {
            /** @description Letters, digits, `-`, `_` and `.`, but no `.` at the start. */
            name: string;
        };
        Watch: {
            /** Format: int64 */
            id: number;
        };
        WatchRequest: {
            path: string;
            /** @description Also watches all the folders below. */
            recursive?: boolean;
            user?: string | null;
        };
        Webhook: {
            /** Format: date-time */
            createdAt: string;
            id: string;
            /** @description Why the latest attempt failed, if it did. */
            lastError?: string | null;
            url: string;
        };
        WebhookRequest: {
            /** @description Where to send each of the key's events, within its ceiling. */
            url: string;
        };
    };
    responses: {
        /** @description The request failed. */
        Problem: {
            headers: {
                /** @description Seconds, with 429 and 503. */
                "Retry-After"?: number;
                [name: string]: unknown;
            };
            content: {
                "application/problem+json": components["schemas"]["Problem"];
            };
        };
    };
    parameters: never;
    requestBodies: never;
    headers: never;
    pathItems: never;
}
export interface operations {
    list_all_sandboxes: {
        parameters: {
            query?: {
                /** @description Only those of the key with this id. */
                key?: string;
                /** @description Only those in this state. */
                state?: components["schemas"]["State"];
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of them. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_SandboxSummary"];
                };
            };
        };
    };
    get_any_sandbox: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description The sandbox. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["SandboxSummary"];
                };
            };
        };
    };
    remove_any_sandbox: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is gone. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    pause_any_sandbox: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is paused, or was already. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["SandboxSummary"];
                };
            };
        };
    };
    run_batch: {
        parameters: {
            query?: never;
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["BatchRequest"];
            };
        };
        responses: {
            /** @description A line for each run, in the order in which they end. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/x-ndjson": components["schemas"]["BatchLine"];
                };
            };
        };
    };
    list_builds: {
        parameters: {
            query?: {
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of them. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_Build"];
                };
            };
        };
    };
    get_build: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The build's id. */
                build: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description The build. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Build"];
                };
            };
        };
    };
    cancel_build: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The build's id. */
                build: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description The build. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Build"];
                };
            };
        };
    };
    follow_build: {
        parameters: {
            query?: {
                /** @description The `position` of the last line that was received. The default is the start. */
                position?: number;
            };
            header?: never;
            path: {
                /** @description The build's id. */
                build: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A stream. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/x-ndjson": components["schemas"]["StreamLine"];
                };
            };
        };
    };
    serve_client_folder: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The folder's id. */
                folder: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A WebSocket of JSON messages. */
            101: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    take_stream: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The folder's id. */
                folder: string;
                /** @description The stream's id. */
                stream: number;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A WebSocket of binary messages. */
            101: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    follow_events: {
        parameters: {
            query?: {
                /** @description The `position` of the last line that was received. By default only new events come. */
                position?: number;
                /** @description Follows every key's sandboxes. Only for an admin. */
                all_keys?: boolean;
            };
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A line for each event. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/x-ndjson": components["schemas"]["LifecycleLine"];
                };
            };
        };
    };
    get_own_key: {
        parameters: {
            query?: never;
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description The key. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Key"];
                };
            };
        };
    };
    list_keys: {
        parameters: {
            query?: {
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of them. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_Key"];
                };
            };
        };
    };
    add_key: {
        parameters: {
            query?: never;
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["KeyRequest"];
            };
        };
        responses: {
            /** @description The key and its secret. */
            201: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["NewKey"];
                };
            };
        };
    };
    revoke_key: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The key's id. */
                key: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is revoked, or was already. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    update_key: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The key's id. */
                key: string;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["KeyChange"];
            };
        };
        responses: {
            /** @description The key. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Key"];
                };
            };
        };
    };
    purge_key: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The key's id. */
                key: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description They are gone. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    rotate_key: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The key's id. */
                key: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description The key and its new secret. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["NewKey"];
                };
            };
        };
    };
    run: {
        parameters: {
            query?: never;
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["RunRequest"];
            };
        };
        responses: {
            /** @description The result, or on request a stream that ends with it. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["RunResult"];
                    "application/x-ndjson": components["schemas"]["StreamLine"];
                };
            };
        };
    };
    list_sandboxes: {
        parameters: {
            query?: {
                /** @description Only those in this state. */
                state?: components["schemas"]["State"];
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of them. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_Sandbox"];
                };
            };
        };
    };
    create_sandbox: {
        parameters: {
            query?: never;
            header?: {
                /** @description A repeat of a request that succeeded with this value answers with what that one made. */
                "Idempotency-Key"?: string;
            };
            path?: never;
            cookie?: never;
        };
        requestBody?: {
            content: {
                "application/json": components["schemas"]["SandboxRequest"] | null;
            };
        };
        responses: {
            /** @description It is running. */
            201: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Sandbox"];
                };
            };
        };
    };
    get_sandbox: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description The sandbox. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Sandbox"];
                };
            };
        };
    };
    remove_sandbox: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is gone. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    update_sandbox: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: {
            content: {
                "application/json": components["schemas"]["SandboxChange"] | null;
            };
        };
        responses: {
            /** @description The sandbox. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Sandbox"];
                };
            };
        };
    };
    list_audit_events: {
        parameters: {
            query?: {
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of them. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_AuditEvent"];
                };
            };
        };
    };
    follow_cell: {
        parameters: {
            query?: {
                /** @description The `position` of the last line that was received. The default is the start. */
                position?: number;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The cell's id. */
                cell: number;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A stream. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/x-ndjson": components["schemas"]["StreamLine"];
                };
            };
        };
    };
    interrupt_cell: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The cell's id. */
                cell: number;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description No other cell is touched. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    list_contexts: {
        parameters: {
            query?: {
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of them. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_Context"];
                };
            };
        };
    };
    create_context: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: {
            content: {
                "application/json": components["schemas"]["ContextRequest"] | null;
            };
        };
        responses: {
            /** @description It takes cells. */
            201: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Context"];
                };
            };
        };
    };
    close_context: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The context's id. */
                context: number;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is gone. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    run_cell: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The context's id. */
                context: number;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["CellRequest"];
            };
        };
        responses: {
            /** @description The result, or on request a stream. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["CellResult"];
                    "application/x-ndjson": components["schemas"]["StreamLine"];
                };
            };
        };
    };
    interrupt_context: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The context's id. */
                context: number;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description The context keeps its state. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    restart_context: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The context's id. */
                context: number;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description Its state is gone. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    exec: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["ProcessRequest"];
            };
        };
        responses: {
            /** @description Up to 16 MiB of each output, or on request a stream. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["ExecResult"];
                    "application/x-ndjson": components["schemas"]["StreamLine"];
                };
            };
        };
    };
    read_file: {
        parameters: {
            query: {
                /** @description A relative one starts at the account's home. */
                path: string;
                /** @description The account whose rights apply. The default is `user`. */
                user?: string;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description Its bytes. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/octet-stream": components["schemas"]["Binary"];
                };
            };
        };
    };
    write_file: {
        parameters: {
            query: {
                /** @description A relative one starts at the account's home. */
                path: string;
                /** @description The account whose rights apply. The default is `user`. */
                user?: string;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: {
            content: {
                "application/octet-stream": components["schemas"]["Binary"] | null;
            };
        };
        responses: {
            /** @description The file. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["FileInfo"];
                };
            };
        };
    };
    remove_file: {
        parameters: {
            query: {
                /** @description A relative one starts at the account's home. */
                path: string;
                /** @description The account whose rights apply. The default is `user`. */
                user?: string;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is gone. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    get_file_info: {
        parameters: {
            query: {
                /** @description A relative one starts at the account's home. */
                path: string;
                /** @description The account whose rights apply. The default is `user`. */
                user?: string;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description Its particulars. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["FileInfo"];
                };
            };
        };
    };
    move_file: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["MoveRequest"];
            };
        };
        responses: {
            /** @description It is moved. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    list_folder: {
        parameters: {
            query: {
                /** @description A relative one starts at the account's home. */
                path: string;
                /** @description The account whose rights apply. The default is `user`. */
                user?: string;
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of its entries. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_FileInfo"];
                };
            };
        };
    };
    make_folder: {
        parameters: {
            query: {
                /** @description A relative one starts at the account's home. */
                path: string;
                /** @description The account whose rights apply. The default is `user`. */
                user?: string;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is there. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    download_folder: {
        parameters: {
            query: {
                /** @description A relative one starts at the account's home. */
                path: string;
                /** @description The account whose rights apply. The default is `user`. */
                user?: string;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description The archive. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/x-tar": components["schemas"]["Binary"];
                };
            };
        };
    };
    upload_folder: {
        parameters: {
            query: {
                /** @description A relative one starts at the account's home. */
                path: string;
                /** @description The account whose rights apply. The default is `user`. */
                user?: string;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/x-tar": components["schemas"]["Binary"];
            };
        };
        responses: {
            /** @description All of it is unpacked. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    fork_sandbox: {
        parameters: {
            query?: never;
            header?: {
                /** @description A repeat of a request that succeeded with this value answers with what that one made. */
                "Idempotency-Key"?: string;
            };
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: {
            content: {
                "application/json": components["schemas"]["ForkRequest"] | null;
            };
        };
        responses: {
            /** @description All of them are running. */
            201: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Forks"];
                };
            };
        };
    };
    pause_sandbox: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is paused, or was already. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Sandbox"];
                };
            };
        };
    };
    set_policy: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: {
            content: {
                "application/json": components["schemas"]["Policy"] | null;
            };
        };
        responses: {
            /** @description The sandbox. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Sandbox"];
                };
            };
        };
    };
    list_processes: {
        parameters: {
            query?: {
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of them. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_ProcessInfo"];
                };
            };
        };
    };
    start_process: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["ProcessRequest"];
            };
        };
        responses: {
            /** @description It has started. */
            201: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Process"];
                };
            };
        };
    };
    get_process: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The process's id. */
                process: number;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description The process. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Process"];
                };
            };
        };
    };
    kill_process: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The process's id. */
                process: number;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description They have ended. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    follow_process: {
        parameters: {
            query?: {
                /** @description The `position` of the last line that was received. The default is the start. */
                position?: number;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The process's id. */
                process: number;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A stream. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/x-ndjson": components["schemas"]["StreamLine"];
                };
            };
        };
    };
    write_input: {
        parameters: {
            query?: {
                /** @description Closes the input afterwards. On a terminal this types Ctrl-D. */
                close?: boolean;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The process's id. */
                process: number;
            };
            cookie?: never;
        };
        requestBody?: {
            content: {
                "application/octet-stream": components["schemas"]["Binary"] | null;
            };
        };
        responses: {
            /** @description It is written. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    resize_terminal: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The process's id. */
                process: number;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["TerminalSize"];
            };
        };
        responses: {
            /** @description It has the new size. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    signal_process: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The process's id. */
                process: number;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["SignalRequest"];
            };
        };
        responses: {
            /** @description It is sent. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    resume_sandbox: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: {
            content: {
                "application/json": components["schemas"]["ResumeRequest"] | null;
            };
        };
        responses: {
            /** @description It is running, or was already. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Sandbox"];
                };
            };
        };
    };
    roll_back_sandbox: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: {
            content: {
                "application/json": components["schemas"]["RollbackRequest"] | null;
            };
        };
        responses: {
            /** @description It is running. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Sandbox"];
                };
            };
        };
    };
    take_snapshot: {
        parameters: {
            query?: never;
            header?: {
                /** @description A repeat of a request that succeeded with this value answers with what that one made. */
                "Idempotency-Key"?: string;
            };
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: {
            content: {
                "application/json": components["schemas"]["SnapshotRequest"] | null;
            };
        };
        responses: {
            /** @description It is on disk. */
            201: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Snapshot"];
                };
            };
        };
    };
    get_usage: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description What it takes from the host. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Usage"];
                };
            };
        };
    };
    watch_folder: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["WatchRequest"];
            };
        };
        responses: {
            /** @description Changes are noted from now on. */
            201: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Watch"];
                };
            };
        };
    };
    stop_watch: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The watch's id. */
                watch: number;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It has ended. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    follow_watch: {
        parameters: {
            query?: {
                /** @description The `position` of the last line that was received. The default is the start. */
                position?: number;
            };
            header?: never;
            path: {
                /** @description The sandbox's id. */
                sandbox: string;
                /** @description The watch's id. */
                watch: number;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A stream. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/x-ndjson": components["schemas"]["StreamLine"];
                };
            };
        };
    };
    list_snapshots: {
        parameters: {
            query?: {
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of them. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_Snapshot"];
                };
            };
        };
    };
    get_snapshot: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The snapshot's id. */
                snapshot: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description The snapshot. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Snapshot"];
                };
            };
        };
    };
    remove_snapshot: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The snapshot's id. */
                snapshot: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is gone. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    list_templates: {
        parameters: {
            query?: {
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of them. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_Template"];
                };
            };
        };
    };
    build_template: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The template's name. */
                template: string;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["BuildRequest"];
            };
        };
        responses: {
            /** @description New sandboxes start from it. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["BuiltTemplate"];
                };
            };
        };
    };
    remove_template: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The template's name. */
                template: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is gone. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    share_template: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The template's name. */
                template: string;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["TemplateChange"];
            };
        };
        responses: {
            /** @description The template. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Template"];
                };
            };
        };
    };
    start_build: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The template's name. */
                template: string;
            };
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["BuildRequest"];
            };
        };
        responses: {
            /** @description The build. */
            202: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Build"];
                };
            };
        };
    };
    list_volumes: {
        parameters: {
            query?: {
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of them. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_Volume"];
                };
            };
        };
    };
    create_volume: {
        parameters: {
            query?: never;
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["VolumeRequest"];
            };
        };
        responses: {
            /** @description The volume. */
            201: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Volume"];
                };
            };
        };
    };
    get_volume: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The volume's name. */
                volume: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description The volume. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Volume"];
                };
            };
        };
    };
    remove_volume: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The volume's name. */
                volume: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is gone. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    read_volume_file: {
        parameters: {
            query: {
                /** @description It starts at the top of the volume, with or without a slash. */
                path: string;
            };
            header?: never;
            path: {
                /** @description The volume's name. */
                volume: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description Its bytes. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/octet-stream": components["schemas"]["Binary"];
                };
            };
        };
    };
    write_volume_file: {
        parameters: {
            query: {
                /** @description It starts at the top of the volume, with or without a slash. */
                path: string;
            };
            header?: never;
            path: {
                /** @description The volume's name. */
                volume: string;
            };
            cookie?: never;
        };
        requestBody?: {
            content: {
                "application/octet-stream": components["schemas"]["Binary"] | null;
            };
        };
        responses: {
            /** @description The file. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["VolumeFileInfo"];
                };
            };
        };
    };
    remove_volume_file: {
        parameters: {
            query: {
                /** @description It starts at the top of the volume, with or without a slash. */
                path: string;
            };
            header?: never;
            path: {
                /** @description The volume's name. */
                volume: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is gone. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    get_volume_file_info: {
        parameters: {
            query: {
                /** @description It starts at the top of the volume, with or without a slash. */
                path: string;
            };
            header?: never;
            path: {
                /** @description The volume's name. */
                volume: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description Its particulars. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["VolumeFileInfo"];
                };
            };
        };
    };
    list_volume_folder: {
        parameters: {
            query: {
                /** @description It starts at the top of the volume, with or without a slash. */
                path: string;
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path: {
                /** @description The volume's name. */
                volume: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of its entries. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_VolumeFileInfo"];
                };
            };
        };
    };
    make_volume_folder: {
        parameters: {
            query: {
                /** @description It starts at the top of the volume, with or without a slash. */
                path: string;
            };
            header?: never;
            path: {
                /** @description The volume's name. */
                volume: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is there. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
    list_webhooks: {
        parameters: {
            query?: {
                /** @description The most items to return. The default is 100. */
                limit?: number;
                /** @description The `next` of the page before. */
                after?: string;
            };
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description A page of them. */
            200: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["Page_Webhook"];
                };
            };
        };
    };
    add_webhook: {
        parameters: {
            query?: never;
            header?: never;
            path?: never;
            cookie?: never;
        };
        requestBody: {
            content: {
                "application/json": components["schemas"]["WebhookRequest"];
            };
        };
        responses: {
            /** @description The webhook and its secret. */
            201: {
                headers: {
                    [name: string]: unknown;
                };
                content: {
                    "application/json": components["schemas"]["NewWebhook"];
                };
            };
        };
    };
    remove_webhook: {
        parameters: {
            query?: never;
            header?: never;
            path: {
                /** @description The webhook's id. */
                webhook: string;
            };
            cookie?: never;
        };
        requestBody?: never;
        responses: {
            /** @description It is gone. */
            204: {
                headers: {
                    [name: string]: unknown;
                };
                content?: never;
            };
        };
    };
}

export const ROUTES = {
    list_all_sandboxes: {"method":"GET","path":"/v1/admin/sandboxes"},
    remove_any_sandbox: {"method":"DELETE","path":"/v1/admin/sandboxes/{sandbox}"},
    get_any_sandbox: {"method":"GET","path":"/v1/admin/sandboxes/{sandbox}"},
    pause_any_sandbox: {"method":"POST","path":"/v1/admin/sandboxes/{sandbox}/pause"},
    run_batch: {"method":"POST","path":"/v1/batch","bodyType":"application/json"},
    list_builds: {"method":"GET","path":"/v1/builds"},
    cancel_build: {"method":"DELETE","path":"/v1/builds/{build}"},
    get_build: {"method":"GET","path":"/v1/builds/{build}"},
    follow_build: {"method":"GET","path":"/v1/builds/{build}/events"},
    serve_client_folder: {"method":"GET","path":"/v1/client-folders/{folder}"},
    take_stream: {"method":"GET","path":"/v1/client-folders/{folder}/streams/{stream}"},
    follow_events: {"method":"GET","path":"/v1/events"},
    get_own_key: {"method":"GET","path":"/v1/key"},
    list_keys: {"method":"GET","path":"/v1/keys"},
    add_key: {"method":"POST","path":"/v1/keys","bodyType":"application/json"},
    revoke_key: {"method":"DELETE","path":"/v1/keys/{key}"},
    update_key: {"method":"PATCH","path":"/v1/keys/{key}","bodyType":"application/json"},
    purge_key: {"method":"POST","path":"/v1/keys/{key}/purge"},
    rotate_key: {"method":"POST","path":"/v1/keys/{key}/rotate"},
    run: {"method":"POST","path":"/v1/run","bodyType":"application/json"},
    list_sandboxes: {"method":"GET","path":"/v1/sandboxes"},
    create_sandbox: {"method":"POST","path":"/v1/sandboxes","bodyType":"application/json","isKeyed":true},
    remove_sandbox: {"method":"DELETE","path":"/v1/sandboxes/{sandbox}"},
    get_sandbox: {"method":"GET","path":"/v1/sandboxes/{sandbox}"},
    update_sandbox: {"method":"PATCH","path":"/v1/sandboxes/{sandbox}","bodyType":"application/json"},
    list_audit_events: {"method":"GET","path":"/v1/sandboxes/{sandbox}/audit"},
    follow_cell: {"method":"GET","path":"/v1/sandboxes/{sandbox}/cells/{cell}/events"},
    interrupt_cell: {"method":"POST","path":"/v1/sandboxes/{sandbox}/cells/{cell}/interrupt"},
    list_contexts: {"method":"GET","path":"/v1/sandboxes/{sandbox}/contexts"},
    create_context: {"method":"POST","path":"/v1/sandboxes/{sandbox}/contexts","bodyType":"application/json"},
    close_context: {"method":"DELETE","path":"/v1/sandboxes/{sandbox}/contexts/{context}"},
    run_cell: {"method":"POST","path":"/v1/sandboxes/{sandbox}/contexts/{context}/cells","bodyType":"application/json"},
    interrupt_context: {"method":"POST","path":"/v1/sandboxes/{sandbox}/contexts/{context}/interrupt"},
    restart_context: {"method":"POST","path":"/v1/sandboxes/{sandbox}/contexts/{context}/restart"},
    exec: {"method":"POST","path":"/v1/sandboxes/{sandbox}/exec","bodyType":"application/json"},
    remove_file: {"method":"DELETE","path":"/v1/sandboxes/{sandbox}/files"},
    read_file: {"method":"GET","path":"/v1/sandboxes/{sandbox}/files"},
    write_file: {"method":"PUT","path":"/v1/sandboxes/{sandbox}/files","bodyType":"application/octet-stream"},
    get_file_info: {"method":"GET","path":"/v1/sandboxes/{sandbox}/files/info"},
    move_file: {"method":"POST","path":"/v1/sandboxes/{sandbox}/files/move","bodyType":"application/json"},
    list_folder: {"method":"GET","path":"/v1/sandboxes/{sandbox}/folders"},
    make_folder: {"method":"PUT","path":"/v1/sandboxes/{sandbox}/folders"},
    download_folder: {"method":"GET","path":"/v1/sandboxes/{sandbox}/folders/archive"},
    upload_folder: {"method":"PUT","path":"/v1/sandboxes/{sandbox}/folders/archive","bodyType":"application/x-tar"},
    fork_sandbox: {"method":"POST","path":"/v1/sandboxes/{sandbox}/fork","bodyType":"application/json","isKeyed":true},
    pause_sandbox: {"method":"POST","path":"/v1/sandboxes/{sandbox}/pause"},
    set_policy: {"method":"PUT","path":"/v1/sandboxes/{sandbox}/policy","bodyType":"application/json"},
    list_processes: {"method":"GET","path":"/v1/sandboxes/{sandbox}/processes"},
    start_process: {"method":"POST","path":"/v1/sandboxes/{sandbox}/processes","bodyType":"application/json"},
    kill_process: {"method":"DELETE","path":"/v1/sandboxes/{sandbox}/processes/{process}"},
    get_process: {"method":"GET","path":"/v1/sandboxes/{sandbox}/processes/{process}"},
    follow_process: {"method":"GET","path":"/v1/sandboxes/{sandbox}/processes/{process}/events"},
    write_input: {"method":"POST","path":"/v1/sandboxes/{sandbox}/processes/{process}/input","bodyType":"application/octet-stream"},
    resize_terminal: {"method":"POST","path":"/v1/sandboxes/{sandbox}/processes/{process}/resize","bodyType":"application/json"},
    signal_process: {"method":"POST","path":"/v1/sandboxes/{sandbox}/processes/{process}/signal","bodyType":"application/json"},
    resume_sandbox: {"method":"POST","path":"/v1/sandboxes/{sandbox}/resume","bodyType":"application/json"},
    roll_back_sandbox: {"method":"POST","path":"/v1/sandboxes/{sandbox}/rollback","bodyType":"application/json"},
    take_snapshot: {"method":"POST","path":"/v1/sandboxes/{sandbox}/snapshots","bodyType":"application/json","isKeyed":true},
    get_usage: {"method":"GET","path":"/v1/sandboxes/{sandbox}/usage"},
    watch_folder: {"method":"POST","path":"/v1/sandboxes/{sandbox}/watches","bodyType":"application/json"},
    stop_watch: {"method":"DELETE","path":"/v1/sandboxes/{sandbox}/watches/{watch}"},
    follow_watch: {"method":"GET","path":"/v1/sandboxes/{sandbox}/watches/{watch}/events"},
    list_snapshots: {"method":"GET","path":"/v1/snapshots"},
    remove_snapshot: {"method":"DELETE","path":"/v1/snapshots/{snapshot}"},
    get_snapshot: {"method":"GET","path":"/v1/snapshots/{snapshot}"},
    list_templates: {"method":"GET","path":"/v1/templates"},
    remove_template: {"method":"DELETE","path":"/v1/templates/{template}"},
    share_template: {"method":"PATCH","path":"/v1/templates/{template}","bodyType":"application/json"},
    build_template: {"method":"PUT","path":"/v1/templates/{template}","bodyType":"application/json"},
    start_build: {"method":"POST","path":"/v1/templates/{template}/builds","bodyType":"application/json"},
    list_volumes: {"method":"GET","path":"/v1/volumes"},
    create_volume: {"method":"POST","path":"/v1/volumes","bodyType":"application/json"},
    remove_volume: {"method":"DELETE","path":"/v1/volumes/{volume}"},
    get_volume: {"method":"GET","path":"/v1/volumes/{volume}"},
    remove_volume_file: {"method":"DELETE","path":"/v1/volumes/{volume}/files"},
    read_volume_file: {"method":"GET","path":"/v1/volumes/{volume}/files"},
    write_volume_file: {"method":"PUT","path":"/v1/volumes/{volume}/files","bodyType":"application/octet-stream"},
    get_volume_file_info: {"method":"GET","path":"/v1/volumes/{volume}/files/info"},
    list_volume_folder: {"method":"GET","path":"/v1/volumes/{volume}/folders"},
    make_volume_folder: {"method":"PUT","path":"/v1/volumes/{volume}/folders"},
    list_webhooks: {"method":"GET","path":"/v1/webhooks"},
    add_webhook: {"method":"POST","path":"/v1/webhooks","bodyType":"application/json"},
    remove_webhook: {"method":"DELETE","path":"/v1/webhooks/{webhook}"},
};
export const MAP_FIELDS = ["args","env","files","files_base64","forms","metadata","secrets","value"];
export const MAP_LIST_FIELDS = ["displays"];
