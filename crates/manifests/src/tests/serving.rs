use std::fs;
use std::os::unix::fs::symlink;

use http::Method;
use http_body_util::BodyExt;

use crate::StaticFiles;

#[tokio::test]
async fn only_files_inside_the_static_directory_are_served() {
    let server = tempfile::tempdir().unwrap();
    let at = |path: &str| server.path().join(path);
    let chart: Vec<u8> = (0..100_000u32).map(|index| (index % 251) as u8).collect();
    fs::create_dir_all(at("static/charts")).unwrap();
    for name in ["static/charts/a b.tgz", "static/.hidden", "token", "static-beside"] {
        fs::write(at(name), &chart).unwrap();
    }
    for (target, link) in [("charts/a b.tgz", "latest"), ("../token", "out"), ("..", "up"), ("../static-beside", "by")]
    {
        symlink(target, at("static").join(link)).unwrap();
    }
    let files = StaticFiles::new(at("static"));
    for name in ["/static/charts/a%20b.tgz", "/static/latest"] {
        let response = files.answer(&Method::GET, name).await;
        assert!(response.into_body().collect().await.unwrap().to_bytes() == chart);
    }
    assert_eq!(files.answer(&Method::HEAD, "/static/latest").await.headers()["content-length"], "100000");
    assert_eq!(files.answer(&Method::PUT, "/static/latest").await.status(), 405);
    let absolute = at("token").display().to_string();
    for name in
        ["", "charts", "charts/", "../token", "%2e%2e%2ftoken", "out", "up/token", "by", ".hidden", "%00", &absolute]
    {
        assert_eq!(files.answer(&Method::GET, &format!("/static/{name}")).await.status(), 404, "{name}");
    }
}
