"""A sandbox's pages, as a browser sees them."""

from browser import chromium
from guests import PROGRAMS, client, small_guests
from harness import eventually


def test_a_page_under_proxy_has_an_origin_of_its_own_and_sets_no_cookie_of_the_servers(server, tmp_path):
    with small_guests(server) as guests, chromium(tmp_path) as page:
        guest = guests.create()
        guest.start("page", (PROGRAMS / "greedy_page.py").read_text())
        eventually(lambda: guest.get(9000, "/").is_success)
        site, path = server.url.replace("127.0.0.1", "localhost"), f"/proxy/{guest.id}/9000"
        page.call("Page.navigate", url=f"{site}{path}/")
        assert eventually(lambda: page.text("#origin")) == "null"

        def cookies(url):
            return [cookie["name"] for cookie in page.call("Network.getCookies", urls=[url])["cookies"]]

        assert (cookies(f"{site}/dashboard/"), cookies(f"{site}{path}/")) == ([], ["header"])
        assert "Strict-Transport-Security" not in guest.get(9000, "/").headers

        own_host = client.get(server.url, headers={"Host": f"9000-{guest.id}.localhost"}).headers
        assert own_host["Set-Cookie"] == "header=1; path = /; HttpOnly" and "Content-Security-Policy" not in own_host
