package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/goreleaser/nfpm/v2"
	"github.com/goreleaser/nfpm/v2/deb"
	"github.com/goreleaser/nfpm/v2/files"
	"github.com/goreleaser/nfpm/v2/rpm"
)

// writePackages makes packages with no scripts and no unit: an upgrade must not
// restart the gateway unasked, and the unit's sandbox depends on the config.
func (r *release) writePackages(arch string, binaries []binary) error {
	for format, packager := range map[string]nfpm.Packager{"deb": deb.Default, "rpm": rpm.DefaultRPM} {
		info := nfpm.WithDefaults(&nfpm.Info{
			Name: name, Arch: arch, Platform: "linux", Version: r.version, MTime: r.time,
			Description: description, Section: "admin", Maintainer: "The kms-gateway maintainers",
		})
		info.Depends, info.RPM.BuildHost = []string{"ca-certificates"}, "localhost"
		add := func(source, destination string, mode os.FileMode) {
			info.Contents = append(info.Contents, &files.Content{
				Source: source, Destination: destination, FileInfo: &files.ContentFileInfo{Mode: mode, MTime: r.time},
			})
		}
		for _, b := range binaries {
			add(b.path, "/usr/bin/"+b.program, 0o755)
		}
		for _, page := range []string{"README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md"} {
			add(filepath.Join(r.source, page), "/"+docDir+page, 0o644)
		}
		add(filepath.Join(r.source, "docs"), "/"+docDir+"docs", 0o644)
		add(r.path(name, noticesFile), "/"+docDir+noticesFile, 0o644)
		err := writeFile(r.path(name, arch+"."+format), func(f *os.File) error { return packager.Package(info, f) })
		if err != nil {
			return fmt.Errorf("%s package: %w", format, err)
		}
	}
	return nil
}
