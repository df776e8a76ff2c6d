// Command dist is `make dist`. It needs only Go, a C compiler for PKCS#11 and
// ssh-keygen to sign: no Docker daemon, base image or packaging tool. It is a
// module of its own to keep its libraries out of the gateway's.
package main

import (
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	name        = "kms-gateway"
	description = "Kubernetes KMS plugin"
	sumsFile    = "SHA256SUMS"
)

// release is one run. Files bear the last commit's time, so that it can be repeated.
type release struct {
	source, out, version  string
	signingKey            string
	time                  time.Time
	pkcs11, awsOnly, fips bool
}

func main() {
	var r release
	flag.StringVar(&r.source, "source", "../..", "the gateway's module")
	flag.StringVar(&r.out, "out", "../../dist", "output directory; an earlier release there is replaced")
	flag.StringVar(&r.version, "version", "", "semantic version (default: the commit's tag, or 0.0.0-gCOMMIT)")
	archs := flag.String("arch", "amd64,arm64", "architectures")
	flag.BoolVar(&r.pkcs11, "pkcs11", true, "also build with PKCS#11, for this machine's architecture")
	flag.BoolVar(&r.awsOnly, "awsonly", true, "also build the AWS-only gateway and its image")
	flag.BoolVar(&r.fips, "fips", true, "also build both programs with Go's FIPS 140-3 module, and their image")
	flag.StringVar(&r.signingKey, "signing-key", "", "SSH key that signs the checksums; a path from -source")
	flag.Parse()
	if err := r.run(strings.Split(*archs, ",")); err != nil {
		fmt.Fprintln(os.Stderr, "dist:", err)
		os.Exit(1)
	}
}

func (r *release) run(archs []string) (err error) {
	r.out, err = filepath.Abs(r.out)
	if err != nil {
		return err
	}
	if err := r.stamp(); err != nil {
		return err
	}
	if err := r.findSigningKey(); err != nil {
		return err
	}
	if err := r.clean(); err != nil {
		return err
	}
	if err := r.writeNotices(archs); err != nil {
		return err
	}
	if err := r.buildPKCS11(archs); err != nil {
		return err
	}
	if err := r.buildStatic(archs); err != nil {
		return err
	}
	if err := r.buildFIPS(archs); err != nil {
		return err
	}
	if err := r.writeSums(); err != nil {
		return err
	}
	return r.sign()
}

func (r *release) stamp() error {
	git := func(args ...string) string {
		// A source archive has no history.
		out, _ := exec.Command("git", append([]string{"-C", r.source}, args...)...).Output()
		return strings.TrimSpace(string(out))
	}
	r.time = time.Now().UTC()
	if seconds, err := strconv.ParseInt(git("log", "-1", "--format=%ct"), 10, 64); err == nil {
		r.time = time.Unix(seconds, 0).UTC()
	}
	if r.version == "" {
		r.version = git("describe", "--tags", "--exact-match", "--match", "v[0-9]*")
	}
	if r.version == "" {
		r.version = "0.0.0-g" + git("rev-parse", "--short=12", "HEAD")
	}
	r.version = strings.TrimPrefix(r.version, "v")
	if !regexp.MustCompile(`^\d+\.\d+\.\d+(-[0-9A-Za-z.]+)?$`).MatchString(r.version) {
		return fmt.Errorf("version %q must look like 1.2.3 or 1.2.3-rc.1", r.version)
	}
	return nil
}

// clean removes what an earlier run made, and nothing else.
func (r *release) clean() error {
	if err := os.MkdirAll(r.out, 0o750); err != nil {
		return err
	}
	files, err := r.files()
	for _, file := range append(files, sumsFile, signatureFile) {
		err = errors.Join(err, os.RemoveAll(filepath.Join(r.out, file)))
	}
	return err
}

func (r *release) files() ([]string, error) { return fs.Glob(os.DirFS(r.out), name+"*_*") }

func (r *release) path(program, suffix string) string {
	return filepath.Join(r.out, program+"_"+r.version+"_"+suffix)
}

func (r *release) writeSums() error {
	files, err := r.files()
	if err != nil {
		return err
	}
	return writeFile(filepath.Join(r.out, sumsFile), func(sums *os.File) error {
		for _, file := range files {
			data, err := os.ReadFile(filepath.Join(r.out, file))
			if err != nil {
				return err
			}
			if _, err := fmt.Fprintf(sums, "%x  %s\n", sha256.Sum256(data), file); err != nil {
				return err
			}
		}
		return nil
	})
}

func writeFile(path string, write func(*os.File) error) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(write(f), f.Close())
}
