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
    assert_eq!(recipe.stage.from.as_deref(), Some("example.com/app:2"));
    assert_eq!(
        recipe.notes,
        ["the build argument TYPO is unused; no ARG declares it",]
    );
    let base = Settings {
        env: vec![("A".into(), "1".into())],
        user: Some("nobody".into()),
        workdir: Some("/srv".into()),
        ..Settings::default()
    };
    let (steps, settings) = recipe.stage.plan(&base).unwrap();
    assert_eq!(steps.len(), 3);
    assert_eq!(steps[0].title, "RUN first (line 5)");
    let first = run_of(&steps[0]);
    assert_eq!(
        (&first.env, &first.user, &first.workdir),
        (&base.env, &base.user, &base.workdir)
    );
    let during = run_of(&steps[2]);
    assert_eq!(during.argv, ["echo", "$KEPT"]);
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
        assert_eq!(run_of(&steps[0]).argv, ["/bin/sh", "-c", expected]);
    }
}

#[test]
fn the_escape_directive_counts_only_at_the_top() {
    let value = |top: &str| {
        let recipe = parse(&format!("{top}\nFROM scratch\nENV A=c:\\d`e"), &[]).unwrap();
        assignments(&recipe.stage.plan(&Settings::default()).unwrap().1.env)
    };
    assert_eq!(value("# syntax=x\n#ESCAPE = `"), ["A=c:\\de"]);
    assert_eq!(value("# note\n# escape=`"), ["A=c:d`e"]);
}

#[test]
fn what_would_change_the_result_is_refused_by_name_and_line() {
    for (line, expected) in [
        ("SHELL a", "SHELL takes a JSON list"),
        ("ONBUILD FROM a", "FROM can't follow ONBUILD"),
        ("COPY --checksum=a b c", "COPY has no option --checksum"),
        ("COPY a", "COPY needs a source and a target"),
        (
            "RUN --mount=type=cache b",
            "--mount=type=cache needs a target",
        ),
        (
            "RUN --mount=type=cahce,target=/a b",
            "--mount has no type \"cahce\"; did you mean cache?",
        ),
        (
            "RUN --mount=type=ssh,required b",
            "a build has no SSH agent",
        ),
        ("RUN --network=other b", "RUN --network must be"),
        ("RUN --device=gpu b", "RUN --device is not supported"),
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
}

#[test]
fn a_stage_for_another_platform_fails_only_if_it_is_used() {
    for platform in [
        "linux/amd64",
        "linux/x86_64",
        "Linux/AMD64/v2",
        "amd64",
        "$TARGETPLATFORM",
    ] {
        let recipe = parse(
            &format!("FROM --platform=linux/arm64 a\nFROM --platform={platform} b"),
            &[],
        )
        .unwrap();
        recipe.stage.check().unwrap();
        assert_error(
            recipe.stage_at(0).check(),
            "line 1: FROM --platform=linux/arm64 is not supported",
        );
    }
}

#[test]
fn a_target_is_chosen_by_its_name() {
    let mut recipe = parse("FROM a AS Tools\nFROM tools AS tests\nFROM c", &[]).unwrap();
    assert_error(
        recipe.select_target("test"),
        "no stage is named \"test\"; did you mean tests?",
    );
    recipe.select_target("TESTS").unwrap();
    assert_eq!(recipe.stage.from.as_deref(), Some("tools"));
    assert_eq!(
        (
            recipe.earlier_stages.len(),
            recipe.earlier_stage(1, "tools")
        ),
        (1, Some(0))
    );
}

#[test]
fn commands_pass_from_a_source_as_they_do_in_docker() {
    let body = "CMD [\"old\"]\nSHELL [\"bash\", \"-ec\"]\nONBUILD RUN echo triggered";
    let (steps, base) = plan_dockerfile(body).unwrap();
    assert!(steps.is_empty());
    let derive = |body: &str| {
        parse(&format!("FROM a\n{body}"), &[])
            .unwrap()
            .stage
            .plan(&base)
            .unwrap()
    };
    let (steps, unchanged) = derive("");
    assert_eq!(run_of(&steps[0]).argv, ["bash", "-ec", "echo triggered"]);
    assert_eq!(unchanged.commands.cmd, ["old"]);
    assert!(unchanged.commands.on_build.is_empty());
    let commands = derive("ENTRYPOINT serve").1.commands;
    assert_eq!(commands.entrypoint, ["bash", "-ec", "serve"]);
    assert!(commands.cmd.is_empty());
    assert_eq!(
        derive("CMD [\"new\"]\nENTRYPOINT [\"serve\"]")
            .1
            .commands
            .cmd,
        ["new"]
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
        "line 202: a stage may have at most 200 steps",
    );
}
