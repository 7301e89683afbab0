//! The host's processor.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

/// Whether the processor offers virtualisation, or else why not. An open `/dev/kvm` proves nothing.
pub fn check_cpu() -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "aenv runs microVMs only on x86-64"
    );
    check_cpuinfo(&cpuinfo()?, has_pvm())
}

pub fn has_pvm() -> bool {
    Path::new("/sys/module/kvm_pvm").exists()
}

/// Memory can be restored only on the model that it was captured on, since the guest has seen what that can do.
/// One model has several sets of features, and the node compares those: see [`aenv_model::Platform`].
pub fn model() -> Result<String> {
    Ok(model_in(&cpuinfo()?))
}

fn cpuinfo() -> Result<String> {
    std::fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")
}

fn field<'a>(cpuinfo: &'a str, name: &str) -> &'a str {
    let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    fields
        .find(|(key, _)| key.trim() == name)
        .map_or("", |(_, value)| value.trim())
}

fn model_in(cpuinfo: &str) -> String {
    let [vendor, family, model] =
        ["vendor_id", "cpu family", "model"].map(|name| field(cpuinfo, name));
    format!("{vendor} family {family} model {model}")
}

fn check_cpuinfo(cpuinfo: &str, has_pvm: bool) -> Result<()> {
    let has = |flag| field(cpuinfo, "flags").split(' ').any(|it| it == flag);
    if has("vmx") || has("svm") {
        Ok(())
    } else if has_pvm {
        bail!(
            "this host's /dev/kvm is PVM, which cannot run a stock guest: set `kernel` and `firecracker` to PVM builds"
        )
    } else if has("hypervisor") {
        bail!(
            "this virtual machine's processor offers no virtualisation; turn on nested virtualisation for it"
        )
    } else {
        bail!("the processor offers no virtualisation; turn on VT-x or AMD-V in the firmware")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_host_is_told_what_it_lacks() {
        let verdict =
            |flags: &str, pvm| check_cpuinfo(&format!("vmx flags\t: x\nflags\t\t: {flags}\n"), pvm);
        assert!(verdict("fpu vmx", false).is_ok() && verdict("svm hypervisor", true).is_ok());
        for (flags, pvm, advice) in [
            ("hypervisor", true, "PVM"),
            ("hypervisor svm_lock", false, "nested"),
            ("fpu", false, "firmware"),
        ] {
            assert!(
                verdict(flags, pvm)
                    .unwrap_err()
                    .to_string()
                    .contains(advice),
                "{flags}"
            );
        }
    }

    #[test]
    fn a_model_is_its_numbers_and_not_its_name() {
        let cpuinfo =
            "vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel name\t: EPYC\nmodel\t\t: 17\n";
        assert_eq!(model_in(cpuinfo), "AuthenticAMD family 25 model 17");
    }
}
