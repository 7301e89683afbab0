use super::*;

#[test]
fn variables_expand_as_in_compose() {
    for (written, expanded) in [
        ("$A-${A}x $$A $ $1 a$", "1-1x $A $ $1 a$"),
        ("${E:-d} ${E-d}. ${NO-d} ${A:-d}", "d . d 1"),
        ("${E:+x}. ${E+x} ${NO+x}. ${A:+${NO-q}}", ". x . q"),
        (
            "${NO:-{a}}x ${A:-{a}}x ${NO:-a}} ${A:-${NO:?unused}}",
            "{a}x 1x a} 1",
        ),
        ("${GIVEN} ${A?} ${RAW}", "file 1 $A"),
    ] {
        let folder = with_keys(&format!("environment: {{V: '{written}'}}"))
            .with(".env", "A=1\nE=\nGIVEN=dotenv\nUNUSED=x");
        let spec = folder.spec(format!(r#"{GROUP} {{ arg GIVEN="file" RAW="$A"; }}"#));
        assert_eq!(
            environment(&spec.nodes[0].services()[0]),
            [("V", expanded)].into()
        );
    }
}

#[test]
fn the_callers_environment_is_never_read() {
    assert!(std::env::var("PATH").is_ok());
    let errors = with_keys("command: $PATH\nuser: ${PATH:?who}\nworking_dir: ${A/b}").errors(GROUP);
    assert_says(
        &errors,
        &[
            "`PATH` is not set\n",
            "arg PATH=",
            "`PATH` is not set: \"who\"",
            "cannot expand this `${`",
        ],
    );
    let loaded =
        with_keys("environment: [PATH, 'B=${PATH:-none}']\nports: ['${PORT}:80']").load(GROUP);
    assert_says(&loaded.diagnostics.to_string(), &["`PATH` has no value"]);
    assert_eq!(
        environment(&loaded.spec.unwrap().nodes[0].services()[0]),
        [("B", "none")].into()
    );
}

#[test]
fn values_without_quotes_are_what_compose_makes_of_them() {
    let read = services(&with_keys(
        "environment: {a: 010, b: 3.10, c: True, d: 0x10, e: yes, f: 1e3, g: '3.10', h: !!str 010, i: 1.2.3, j: -5}",
    ));
    assert_eq!(
        Vec::from_iter(environment(&read[0]).into_values()),
        [
            "8", "3.1", "true", "16", "yes", "1000", "3.10", "010", "1.2.3", "-5"
        ]
    );
}

#[test]
fn env_files_are_read_as_compose_reads_them() {
    let first = r#"
# A comment's quote
A=1
export B = two words  # c
C="a\tb \$A $A \"q\" \\ \z"
D='x\n $A it\'s'
E=a#b
F: yaml
UNSET
H="two
lines" # c
J.K-L=${A:-z}$$
M=
OVER=first
OWN=first
"#;
    let folder = with_keys("env_file: [first.env, {path: absent, required: false}, second.env]\nenvironment: [OWN=own]")
        .with("first.env", first)
        .with("second.env", "\u{feff}OVER=${OVER}+second\r\n");
    let expected = [
        ("A", "1"),
        ("B", "two words"),
        ("C", "a\tb $A 1 \"q\" \\ \\z"),
        ("D", r"x\n $A it's"),
        ("E", "a#b"),
        ("F", "yaml"),
        ("H", "two\nlines"),
        ("J.K-L", "1$"),
        ("M", ""),
        ("OVER", "first+second"),
        ("OWN", "own"),
    ];
    assert_eq!(environment(&services(&folder)[0]), expected.into());

    folder.write("second.env", "A=1\nTOKEN='hunter2\n");
    let errors = folder.errors(GROUP);
    assert_says(&errors, &["second.env:2: this quote is never closed"]);
    assert!(!errors.contains("hunter2"));
}
