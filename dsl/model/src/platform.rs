//! What captured memory depends on in its host. Programs choose their code by the processor's features as they start,
//! and never look again, so they can be restored only where all of those are.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::BackendKind;

/// x86's instructions for programs, as Linux names them. Its other flags come and go with kernels and microcode.
const INSTRUCTIONS: &str = "3dnow 3dnowext 3dnowprefetch abm adx aes apx bmi1 bmi2 cldemote clflushopt clwb clzero \
    cx16 enqcmd f16c fma fma4 fsgsbase gfni lahf_lm movbe movdir64b movdiri mpx mwaitx ospke pclmulqdq pni popcnt \
    rdpid rdpru rdrand rdseed rdtscp rtm serialize sha_ni ssse3 tbm tsxldtrk vaes vpclmulqdq waitpkg xgetbv1 xop \
    xsave xsavec xsaveopt";
const INSTRUCTION_FAMILIES: [&str; 3] = ["amx", "avx", "sse"];
/// What a microVM's kernel relies on as well.
const FOR_KERNELS: &str = "arch_capabilities flush_l1d ibrs_enhanced invpcid la57 md_clear pcid pdpe1gb smap smep \
    umip xsaves";
/// Each adds registers. A container's programs have sized their buffers by those that they found, and would overrun
/// them on a host with more. A microVM goes on seeing the processor that it booted on.
const REGISTER_SETS: [&str; 7] = ["amx_tile", "apx", "avx", "avx512f", "mpx", "ospke", "sve"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    architecture: String,
    page_bytes: usize,
    /// Only for microVMs, whose kernels also go by the processor's model.
    model: Option<String>,
    features: BTreeSet<String>,
}

impl Platform {
    /// `cpuinfo` is the text of `/proc/cpuinfo`.
    pub fn read(cpuinfo: &str, page_bytes: usize, backend: BackendKind) -> Self {
        let field = |name: &str| {
            let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            fields
                .find(|(key, _)| key.trim() == name)
                .map_or("", |(_, value)| value.trim())
        };
        let is_microvm = backend == BackendKind::Firecracker;
        let matters = |flag: &&str| {
            let is_in = |list: &str| list.split(' ').any(|listed| listed == *flag);
            is_in(INSTRUCTIONS)
                || INSTRUCTION_FAMILIES
                    .iter()
                    .any(|family| flag.starts_with(family))
                || is_microvm && is_in(FOR_KERNELS)
        };
        // Arm lists only what programs can use.
        let features = field("flags")
            .split_whitespace()
            .filter(matters)
            .chain(field("Features").split_whitespace());
        let model = format!(
            "{} family {} model {}",
            field("vendor_id"),
            field("cpu family"),
            field("model")
        );
        Self {
            architecture: std::env::consts::ARCH.into(),
            page_bytes,
            model: is_microvm.then_some(model),
            features: features.map(str::to_owned).collect(),
        }
    }

    /// Why this host cannot restore memory that was captured on another, as the end of a sentence about this one.
    pub fn mismatch(&self, captured: &Self) -> Option<String> {
        if self.architecture != captured.architecture {
            return Some(format!(
                "is {}, and the memory is for {}",
                self.architecture, captured.architecture
            ));
        }
        if self.page_bytes != captured.page_bytes {
            return Some(format!(
                "has pages of {} bytes, and the memory of {}",
                self.page_bytes, captured.page_bytes
            ));
        }
        if let (Some(ours), Some(theirs)) = (&self.model, &captured.model)
            && ours != theirs
        {
            return Some(format!(
                "has the processor {ours}, and the memory was captured on {theirs}"
            ));
        }
        let missing: Vec<_> = captured
            .features
            .difference(&self.features)
            .map(String::as_str)
            .collect();
        if !missing.is_empty() {
            return Some(format!(
                "lacks the processor features {}",
                missing.join(", ")
            ));
        }
        let added = self
            .features
            .difference(&captured.features)
            .map(String::as_str);
        let registers: Vec<_> = added
            .filter(|it| self.model.is_none() && REGISTER_SETS.contains(it))
            .collect();
        (!registers.is_empty()).then(|| {
            format!(
                "has registers ({}) that its programs have kept no room for",
                registers.join(", ")
            )
        })
    }

    /// Short, and different for each platform.
    pub fn label(&self) -> String {
        let digest = Sha256::digest(serde_json::json!(self).to_string());
        format!("{} {}", self.architecture, hex::encode(&digest[..4]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SKYLAKE: &str = "fpu sse2 pti avx avx2 avx512f pcid";
    const CASCADE_LAKE: &str = "fpu sse2 avx avx2 avx512f avx512_vnni pcid ibrs_enhanced";

    fn mismatch(backend: BackendKind, host: (u32, &str), captured: (u32, &str)) -> Option<String> {
        let read = |(model, flags)| {
            let cpuinfo = format!(
                "cpu family\t: 6\nmodel name\t: Xeon\nmodel\t\t: {model}\nflags\t\t: {flags}\n"
            );
            Platform::read(&cpuinfo, 4096, backend)
        };
        read(host).mismatch(&read(captured))
    }

    #[test]
    fn one_model_with_fewer_features_is_another_platform() {
        for (backend, missing) in [
            (BackendKind::Container, "avx512_vnni"),
            (BackendKind::Firecracker, "avx512_vnni, ibrs_enhanced"),
        ] {
            let refusal = mismatch(backend, (85, SKYLAKE), (85, CASCADE_LAKE));
            assert_eq!(
                refusal,
                Some(format!("lacks the processor features {missing}"))
            );
            assert_eq!(mismatch(backend, (85, CASCADE_LAKE), (85, SKYLAKE)), None);
        }
    }

    #[test]
    fn only_microvms_mind_the_model_and_only_containers_more_registers() {
        assert_eq!(
            mismatch(BackendKind::Container, (106, SKYLAKE), (85, SKYLAKE)),
            None
        );
        assert!(
            mismatch(BackendKind::Firecracker, (106, SKYLAKE), (85, SKYLAKE))
                .unwrap()
                .contains("model 106")
        );
        assert!(
            mismatch(BackendKind::Container, (85, SKYLAKE), (85, "sse2 avx"))
                .unwrap()
                .contains("(avx512f)")
        );
        assert_eq!(
            mismatch(BackendKind::Firecracker, (85, SKYLAKE), (85, "sse2 avx")),
            None
        );
    }
}
