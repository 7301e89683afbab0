//! Linux's own NFS client, which is what a microVM from an older snapshot has.

use crate::everyday;
use crate::fixture::Client;

#[test]
#[ignore = "needs root and a kernel with an NFSv3 client"]
fn it_does_all_that_a_client_must() {
    everyday::everyday_tools_work_on_a_mount(Client::Kernel);
    everyday::users_have_their_own_rights_and_no_guest_makes_a_device(Client::Kernel);
    everyday::an_open_file_outlives_a_rename_a_restart_and_a_change_of_sandbox(Client::Kernel);
}
