package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// binary is a built program.
type binary struct{ program, arch, path string }

// variant is a way to build. Its suffix ends the names of its files.
type variant struct {
	suffix string
	cgo    bool
	tags   []string
	env    []string
}

func static() variant  { return variant{} }
func awsOnly() variant { return variant{suffix: "_awsonly", tags: []string{"awsonly"}} }

// withPKCS11 has tags that keep host and group look-ups as they are in the static build.
func withPKCS11() variant {
	return variant{suffix: "_pkcs11", cgo: true, tags: []string{"netgo", "osusergo"}}
}

// withFIPS links a frozen version of Go's cryptographic module, and turns its FIPS 140-3 mode on.
func withFIPS() variant { return variant{suffix: "_fips", env: []string{"GOFIPS140=v1.0.0"}} }

// buildFIPS makes the FIPS binaries and their image.
func (r *release) buildFIPS(archs []string) error {
	if !r.fips {
		return nil
	}
	binaries := map[string][]binary{}
	for _, arch := range archs {
		gateway, ctl, err := r.programs(arch, withFIPS())
		if err != nil {
			return fmt.Errorf("the FIPS binaries (-fips=false leaves them out): %w", err)
		}
		binaries[arch] = []binary{gateway, ctl}
	}
	return r.writeImage(withFIPS(), archs, binaries)
}

// buildPKCS11 needs cgo, which builds only for the machine that it runs on.
func (r *release) buildPKCS11(archs []string) error {
	if !r.pkcs11 {
		return nil
	}
	if runtime.GOOS != "linux" || !slices.Contains(archs, runtime.GOARCH) {
		fmt.Printf("leaving out the PKCS#11 binaries: this machine, %s/%s, is not a target\n",
			runtime.GOOS, runtime.GOARCH)
		return nil
	}
	if _, _, err := r.programs(runtime.GOARCH, withPKCS11()); err != nil {
		return fmt.Errorf("the PKCS#11 binaries, which need a C compiler (-pkcs11=false leaves them out): %w", err)
	}
	return nil
}

// buildStatic makes the static binaries, their packages and their images.
func (r *release) buildStatic(archs []string) error {
	full, small := map[string][]binary{}, map[string][]binary{}
	for _, arch := range archs {
		gateway, ctl, err := r.programs(arch, static())
		if err != nil {
			return err
		}
		full[arch] = []binary{gateway, ctl}
		if err := r.writePackages(arch, full[arch]); err != nil {
			return err
		}
		if !r.awsOnly {
			continue
		}
		gateway, err = r.build(name, arch, awsOnly())
		if err != nil {
			return err
		}
		// The operator's tool stays whole, so that it opens any backup.
		small[arch] = []binary{gateway, ctl}
	}
	if r.awsOnly {
		if err := r.writeImage(awsOnly(), archs, small); err != nil {
			return err
		}
	}
	return r.writeImage(static(), archs, full)
}

func (r *release) programs(arch string, v variant) (gateway, ctl binary, err error) {
	gateway, err = r.build(name, arch, v)
	if err == nil {
		ctl, err = r.build(name+"ctl", arch, v)
	}
	return gateway, ctl, err
}

// build makes one program and its SBOM.
func (r *release) build(program, arch string, v variant) (binary, error) {
	b := binary{program, arch, r.path(program, "linux_"+arch+v.suffix)}
	fmt.Println("building", filepath.Base(b.path))
	tags, cgo := append([]string{"grpcnotrace"}, v.tags...), "0" // The Makefile says why.
	if v.cgo {
		cgo = "1"
	}
	cmd := exec.Command("go", "build", "-trimpath", "-tags="+strings.Join(tags, ","), "-o", b.path,
		"-ldflags=-s -w -X github.com/kmsgateway/kms-gateway/internal/buildinfo.version=v"+r.version,
		"./cmd/"+program)
	cmd.Dir, cmd.Stderr = r.source, os.Stderr
	cmd.Env = slices.Concat(os.Environ(), v.env, []string{"CGO_ENABLED=" + cgo, "GOOS=linux", "GOARCH=" + arch})
	if err := cmd.Run(); err != nil {
		return b, err
	}
	return b, r.writeSBOM(b)
}
