// What the API answers, as far as the page reads it. /openapi.json describes all of it.

type Topic = "sandboxes" | "names" | "builds" | "series" | "nodes" | "commands";
type Params = Record<string, string | number | boolean | null | undefined>;
type Content = import("preact").ComponentChildren;
type Counts = Record<string, number>;
type Point = [millis: number, value: number];

interface Address { project: string; view: string; item: string; params: Record<string, string> }

interface Pool { name: string; ready: number; claimed: number; warm: number; max: number | null; error: string | null }
interface ClusterNode { name: string; state: string; memory_mib: number; used_mib: number; sandboxes: number }
interface Overview {
  project: string; projects: string[]; version: string; backend: string;
  running: number; paused: number; stopped: number; children: number;
  pool_count: number; pools: Pool[];
  nodes: { count: number; ready: number; rows: ClusterNode[] } | null;
}
interface Series { metric: string; of: string; points: Point[] }

interface Scores {
  total: number; ok: number; failed: number; unscored: number; scored: number;
  lowest: number | null; highest: number | null; mean: number | null;
}
interface Name {
  name: string; kind: string; state: string; note: string | null; is_built: boolean;
  from: string | null; file: string | null; updated_at: string; started_at: string | null; finished_at: string | null;
  scores: Scores | null; dataset: string | null; members: Counts | null; depth: number;
}
interface NamePage { total: number; counts: Counts; rows: Name[] }
interface Step { text: string; cached: boolean; started_at: string; millis: number | null; line: number }
interface Failure { message: string; exit_code: number | null; output: string; place: string | null }
interface Build { steps: Step[]; failure: Failure | null; first_line: number; lines: string[] }
interface NameDetail extends Name { ancestors: string[]; build: Build | null }

interface Child {
  index: number; status: string; score: number | null; parent: number | null; picked_by: string[];
  millis: number; timed_out: boolean; error: string | null; sandbox: string | null;
}
interface ChildDetail extends Child {
  output: string;
  files: { path: string; bytes: number }[];
  has_more_files: boolean;
  result: {
    seed: number; attempts: number; exit_code: number | null; error: string | null; timed_out: boolean;
    scores?: Record<string, number>;
  } | null;
}
interface Round {
  job: string; state: string; scores: Scores; is_outdated: boolean; best: "highest" | "lowest" | null; median: number | null;
  histogram: { from: number; to: number; count: number }[]; children: Child[];
}

interface Usage { cpu_percent: number; memory_mib: number }
interface Sandbox {
  id: string; state: string; source: string; template: string; labels: Record<string, string>; index: number;
  cpus: number; memory_mib: number; started_at: string; ends_at: string | null; cause: string | null;
  limits_hit: string[]; services?: string[]; job?: string; usage?: Usage;
}
interface Command {
  pid: number; command: string; started_at: string | null; millis: number | null; status: string;
  exit_code: number | null; cause: string | null; written: number; output: string;
}
interface SandboxLogs {
  sandbox: Sandbox; events: { at: string; state: string; cause: string | null }[]; commands: Command[]; note: string | null;
}
interface Sample { timestampUnix: number; cpuUsedPct: number; memUsed: number }
