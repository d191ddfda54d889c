//! Dockerfiles.

use std::collections::BTreeMap;

use spacelet_image::Error;
use spacelet_image::recipe::{Recipe, Settings};

use crate::{assert_error, assignments, plan_dockerfile, run_of};

fn parse(text: &str, build_args: &[(&str, &str)]) -> Result<Recipe, Error> {
    let build_args: BTreeMap<_, _> = build_args
        .iter()
        .map(|&(name, value)| (name.into(), value.into()))
        .collect();
    Recipe::from_dockerfile(text.as_bytes(), "Dockerfile", &build_args)
}

#[test]
fn each_step_gets_the_settings_of_its_line() {
    let text = "# syntax=example.com/frontend:1
ARG TAG=1 HIDDEN=h
ARG IMAGE=example.com/app:${TAG}
from --platform=$BUILDPLATFORM $IMAGE as only
RUN first
arg TAG TARGETARCH MODE=slow
ENV KEPT=$MODE-$TAG-$HIDDEN
user app:staff
WORKDIR sub/../app
RUN [\"echo\", \"$KEPT\"]
LABEL a=b
EXPOSE 80
CMD [\"serve\"]
";
    let recipe = parse(text, &[("TAG", "2"), ("MODE", "$fast"), ("TYPO", "")]).unwrap();
    assert_eq!(recipe.from.as_deref(), Some("example.com/app:2"));
    assert_eq!(
        recipe.notes,
        [
            "line 13: CMD is ignored; name a service to start one",
            "the build argument TYPO is unused; no ARG declares it",
        ]
    );
    let base = Settings {
        env: vec![("A".into(), "1".into())],
        user: Some("nobody".into()),
        workdir: Some("/srv".into()),
    };
    let (steps, settings) = recipe.plan(&base).unwrap();
    assert_eq!(steps.len(), 3);
    assert_eq!(steps[0].title, "RUN first (line 5)");
    assert_eq!(run_of(&steps[0]).1, &base);
    let (argv, during) = run_of(&steps[2]);
    assert_eq!(argv, ["echo", "$KEPT"]);
    assert_eq!(
        assignments(&during.env),
        [
            "A=1",
            "TAG=2",
            "TARGETARCH=amd64",
            "MODE=$fast",
            "KEPT=$fast-2-"
        ]
    );
    assert_eq!(during.user.as_deref(), Some("app:staff"));
    assert_eq!(assignments(&settings.env), ["A=1", "KEPT=$fast-2-"]);
    assert_eq!(settings.workdir.as_deref(), Some("/srv/app"));
}

#[test]
fn values_are_quoted_and_expanded() {
    for (line, expected) in [
        (r#"V="a b"'  $A'\ c"#, "a b  $A c"),
        (r#"V two  words "and" $A"#, "two  words and one"),
        (r#"V="\$A \"q\" \n '$A'""#, r#"$A "q" \n 'one'"#),
        ("V=${A}x$Ax$NONE.$", "onex.$"),
        ("V=${NONE:-d},${EMPTY:-d},${EMPTY-d},${A:-d}", "d,d,,one"),
        (
            "V=${NONE:+p},${EMPTY:+p},${EMPTY+p},${A:+${A}s}",
            ",,p,ones",
        ),
        ("A=two V=$A", "one"),
        ("V=a=b", "a=b"),
        ("V=", ""),
        (
            "V=/x:$PATH",
            "/x:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        ),
    ] {
        let (_, settings) = plan_dockerfile(&format!("ENV A=one EMPTY=\nENV {line}")).unwrap();
        assert_eq!(settings.env[2..], [("V".into(), expected.into())], "{line}");
    }
}

#[test]
fn a_command_reaches_the_shell_as_written() {
    for (body, expected) in [
        ("RUN a \\ \n  # note\n\n  && b # kept", "a   && b # kept"),
        ("RUN a \\\r\n b\r\n", "a  b"),
        ("RUN [ -e x ] && echo '$X'", "[ -e x ] && echo '$X'"),
        (
            "RUN echo $((1 << 2)) '<<A' <<<b",
            "echo $((1 << 2)) '<<A' <<<b",
        ),
        ("RUN echo \\\\\nLABEL a=b", "echo \\\\"),
        (
            "RUN <<EOF\n# note\nADD $x \\\n\nEOF",
            "# note\nADD $x \\\n\n",
        ),
        (
            "RUN cat <<-'A' >f && cat << B\n\ta\n\tA\nb\nB",
            "cat <<-'A' >f && cat << B\na\nA\nb\nB",
        ),
    ] {
        let (steps, _) = plan_dockerfile(body).unwrap();
        assert_eq!(steps.len(), 1, "{body}");
        assert_eq!(run_of(&steps[0]).0, ["/bin/sh", "-c", expected]);
    }
}

#[test]
fn the_escape_directive_counts_only_at_the_top() {
    let value = |top: &str| {
        let recipe = parse(&format!("{top}\nFROM scratch\nENV A=c:\\d`e"), &[]).unwrap();
        assignments(&recipe.plan(&Settings::default()).unwrap().1.env)
    };
    assert_eq!(value("# syntax=x\n#ESCAPE = `"), ["A=c:\\de"]);
    assert_eq!(value("# note\n# escape=`"), ["A=c:d`e"]);
}

#[test]
fn what_would_change_the_result_is_refused_by_name_and_line() {
    for (line, expected) in [
        ("add a b", "ADD is not supported; use COPY"),
        ("ENTRYPOINT a", "ENTRYPOINT is not supported"),
        ("SHELL [\"a\"]", "SHELL is not supported"),
        ("ONBUILD RUN a", "ONBUILD is not supported"),
        ("VOLUME /a", "VOLUME is not supported"),
        ("FROM other", "a second FROM is not supported"),
        ("COPY --link --from=a b c", "COPY --from is not supported"),
        ("COPY --parents a b", "COPY --parents is not supported"),
        ("COPY --chmod=u+x a b", "COPY --chmod=u+x is not supported"),
        ("COPY <<A /f\nA", "COPY from a heredoc is not supported"),
        ("COPY a", "COPY needs a source and a target"),
        (
            "RUN --mount=type=cache,target=/a b",
            "RUN --mount is not supported",
        ),
        ("RUN --network=none b", "RUN --network is not supported"),
        (
            "RUN --security=insecure b",
            "RUN --security is not supported",
        ),
        ("RUN <<EOF\na", "no line ends the heredoc <<EOF"),
        ("RUN [1]", "a JSON list must hold only strings"),
        ("RUN", "RUN needs an argument"),
        (
            "CPOY a b",
            "unknown instruction \"CPOY\"; did you mean COPY?",
        ),
        ("ENV A=b c", "\"c\" is not NAME=VALUE"),
        ("ENV A = b", "ENV A has spaces around its ="),
        ("ENV A=\"b", "a closing \" is missing"),
        (
            "ENV A=${B%.*}",
            "the substitution ${B%...} is not supported",
        ),
        ("ENV A=${B:?why}", "B needs a value: why"),
        ("WORKDIR $NONE", "a path is empty"),
    ] {
        assert_error(
            plan_dockerfile(&format!("# note\n{line}")),
            &format!("Dockerfile, line 3: {expected}"),
        );
    }
    assert_error(parse("RUN a", &[]), "line 1: RUN comes before FROM");
    assert_error(parse("# note", &[]), "Dockerfile: it has no FROM");
    assert_error(
        parse("FROM --platform=linux/arm64 a", &[]),
        "sandboxes are linux/amd64",
    );
}

#[test]
fn input_that_grows_without_bound_is_refused() {
    let doubling = format!("ENV A=x\n{}", "ENV A=$A$A\n".repeat(64));
    assert_error(plan_dockerfile(&doubling), "128 KiB");
    assert_error(
        plan_dockerfile(&format!("ENV A={}", "${A:-\"".repeat(100_000))),
        "nested more than 32 deep",
    );
    assert_error(
        plan_dockerfile(&"RUN a\n".repeat(201)),
        "line 202: a recipe may have at most 200 steps",
    );
}
