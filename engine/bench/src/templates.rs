//! What the benchmark's sandboxes run.

/// A request makes it rewrite 16 MiB of its heap, or all of a smaller one.
const SERVER: &str = r#"
        import http.server, os, sys
        heap = bytearray(int(sys.argv[1]) << 20)
        def rewrite(mib):
            for start in range(0, min(mib << 20, len(heap)), 1 << 16):
                heap[start : start + (1 << 16)] = os.urandom(1 << 16)
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                rewrite(16)
                self.send_response(204)
                self.end_headers()
        rewrite(int(sys.argv[1]))
        http.server.HTTPServer(("127.0.0.1", 8080), Handler).serve_forever()
"#;
const SOURCE: &str = r#"from debian="bookworm" { packages "python3"; }"#;

pub const CHANGE_HEAP: &[&str] = &[
    "bash",
    "-c",
    r"exec 3<>/dev/tcp/127.0.0.1/8080; printf 'GET / HTTP/1.0\r\n\r\n' >&3; grep -q 204 <&3",
];
pub const WRITE_LARGE_FILE: &[&str] =
    &["dd", "if=/dev/urandom", "of=/large", "bs=1M", "count=1024"];
pub const CHANGE_LARGE_FILE: &[&str] = &[
    "dd",
    "if=/dev/urandom",
    "of=/large",
    "bs=1",
    "count=1",
    "conv=notrunc",
];
pub const WRITE_MANY_FILES: &[&str] = &[
    "python3",
    "-c",
    "import os\n\
     for n in range(200_000):\n    \
         n % 1000 or os.makedirs(f'/many/{n // 1000}')\n    \
         open(f'/many/{n // 1000}/{n}', 'w').write(str(n))",
];

#[derive(Clone, Copy)]
pub enum Template {
    /// With no process of its own.
    Idle,
    /// A Python web server, with a heap of that many MiB.
    Server(u32),
}

impl Template {
    pub const SMALL: Self = Self::Server(8);

    pub fn name(self) -> String {
        match self {
            Self::Idle => "idle".to_owned(),
            Self::Server(mib) => format!("heap-{mib}"),
        }
    }

    pub fn declaration(self) -> String {
        let name = self.name();
        let Self::Server(mib) = self else {
            return format!("template \"{name}\" {{ {SOURCE}; }}\n");
        };
        let memory_mib = (mib + 512).max(1024);
        format!(
            r#"template "{name}" {{
                {SOURCE}
                memory "{memory_mib}MiB"
                write "/srv/serve.py" """{SERVER}        """
                start "exec python3 /srv/serve.py {mib}"
                ready port=8080 timeout="10m"
            }}
            "#
        )
    }
}

pub const GROUP: &str = "group";
pub const SERVICES: u32 = 3;

pub fn service_names() -> impl Iterator<Item = String> {
    (0..SERVICES).map(|index| format!("service-{index}"))
}

/// Each of its services is the small template.
pub fn group_declaration() -> String {
    let from = Template::SMALL.name();
    let service = |name| format!("service \"{name}\" from=\"{from}\"\n");
    let services: String = service_names().map(service).collect();
    format!("group \"{GROUP}\" {{\n{services}}}\n")
}
