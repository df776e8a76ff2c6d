package keyring

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway/internal/store"
	"github.com/kmsgateway/kms-gateway/gateway/internal/table"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakebackend"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/policy"
)

// host is a machine whose directories outlive its keyrings.
type host struct {
	t *testing.T
	Options
	running *node
}

func withState(t *testing.T) *host {
	return &host{t: t, Options: Options{StateDir: testbed.TmpfsDir(t), Socket: "/run/kms.sock"}}
}

func withKeyCache(t *testing.T) *host {
	h := withState(t)
	h.KeyCacheDir = testbed.TmpfsDir(t)
	return h
}

func (h *host) stop() {
	if h.running != nil {
		h.running.stop()
	}
}

func (h *host) restart(cfg Config) *node {
	h.stop()
	h.running = launchWith(h.t, cfg, h.Options)
	h.running.Await(h.t.Context())
	synctest.Wait()
	return h.running
}

// filesIn returns the files of every keyring in a directory.
func filesIn(t *testing.T, dir string) []string {
	t.Helper()
	files, err := filepath.Glob(filepath.Join(dir, "*", "*"))
	testbed.Must(t, err)
	return files
}

func (n *node) wantUnopened(stored ...backends.Stored) {
	n.t.Helper()
	for _, s := range stored {
		if n.read(s) == nil {
			n.t.Fatal("the data opens")
		}
	}
}

func sameKEK(a, b backends.Stored) bool {
	for name, header := range a.Annotations {
		return bytes.Equal(header, b.Annotations[name])
	}
	return false
}

func TestARestartRemembersWhatHasOpened(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withState(t)
		old := writeApart(t, 300, over(b))
		h.restart(over(b)).mustRead(old...)

		before := b.Unwraps.Load()
		n := h.restart(over(b))
		advance(time.Second)
		if calls := b.Unwraps.Load() - before; calls > 110 {
			t.Errorf("%d calls in the first second", calls)
		}
		b.Set(outage())
		n.mustRead(old[len(old)-50:]...) // The most recently used come first.
		b.Set(nil)
		advance(2 * table.RetryAfter)
		b.Set(outage())
		n.mustRead(old...)
	})
}

func TestARestartKeepsTheKEKThatOtherNodesKnow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withState(t)
		peer := start(t, over(b))
		peer.mustRead(h.restart(over(b)).write())
		n := h.restart(over(b))
		advance(time.Hour)
		b.Set(outage())
		advance(time.Minute)
		peer.mustRead(n.write())
	})
}

func TestARestartDuringAnOutage(t *testing.T) {
	for name, fault := range map[string]fakebackend.Fault{"errors": outage(), "silence": fakebackend.Hang} {
		t.Run(name+", with stateDir", func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b, h := fakes("a")[0], withState(t)
				own := h.restart(over(b)).write()
				b.Set(fault)
				n := h.restart(over(b))
				status, err := n.status()
				if err != nil || status.KeyID != own.KeyID || status.Outage == nil {
					t.Fatalf("Status is %+v, %v; want the key_id and an outage", status, err)
				}
				n.wantUnopened(own)
				b.Set(nil)
				advance(15 * time.Second)
				if !sameKEK(n.write(), own) {
					t.Error("the KEK changed")
				}
			})
		})
		t.Run(name+", with keyCacheDir", func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b, h := fakes("a")[0], withKeyCache(t)
				old := writeApart(t, 3, over(b))
				n := h.restart(over(b))
				n.mustRead(old...)
				own := n.write()
				b.Set(fault)
				for range 2 {
					n = h.restart(over(b))
					advance(4 * time.Second)
					n.wantPhase(Cached)
					n.mustRead(append(old, own)...)
					if n.keyID() != own.KeyID || !sameKEK(n.write(), own) {
						t.Error("the KEK changed")
					}
				}
			})
		})
	}
}

func TestAWrongAnswerBeforeTheFirstVerdictCostsNoCachedKEK(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withKeyCache(t)
		old := writeApart(t, 3, over(b))
		h.restart(over(b)).mustRead(old...)
		h.stop()
		// The KEKs are reopened in one call, while the probe takes two.
		b.Set(fakebackend.Slow(time.Second, fakebackend.Only("unwrap", fakebackend.Fail(backends.BadRequest))))
		n := h.restart(over(b))
		advance(3 * time.Second)
		n.wantPhase(Cached)
		n.mustRead(old...)
	})
}

func TestARestartKeepsTheSlotOfABackendThatIsDown(t *testing.T) {
	for down := range 2 {
		synctest.Test(t, func(t *testing.T) {
			all, h := fakes("a", "b"), withState(t)
			cfg := over(all...)
			cfg.MinBackends = 2
			own := h.restart(cfg).write()
			all[down].Set(outage())
			n := h.restart(cfg)
			advance(time.Minute)
			n.wantPhase(Serving)
			if n.keyID() != own.KeyID || !sameKEK(n.write(), own) {
				t.Errorf("with backend %d down, key_id is %s, want %s", down, n.keyID(), own.KeyID)
			}
		})
	}
}

func TestARestartMakesANewKEKIfTheConfigWould(t *testing.T) {
	for name, change := range map[string]func(*Config, []*fakebackend.Backend){
		"generation":      func(cfg *Config, _ []*fakebackend.Backend) { cfg.Generation++ },
		"backend removed": func(cfg *Config, _ []*fakebackend.Backend) { cfg.Members = cfg.Members[:1] },
		"decryptOnly":     func(cfg *Config, _ []*fakebackend.Backend) { cfg.Members[1].DecryptOnly = true },
		"rotation":        func(_ *Config, all []*fakebackend.Backend) { all[0].Key.Rotate() },
		"backend added": func(cfg *Config, all []*fakebackend.Backend) {
			*cfg = over(append(all, fakes("c")...)...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				all, h := fakes("a", "b"), withKeyCache(t)
				cfg := over(all...)
				own := h.restart(cfg).write()
				h.stop()
				change(&cfg, all)
				n := h.restart(cfg)
				if got, want := n.write().KeyID, start(t, cfg).keyID(); got != want || got == own.KeyID {
					t.Errorf("wrote under %s, want %s", got, want)
				}
				n.mustRead(own)
			})
		})
	}
}

func TestChangedSettingsAreNotWrittenUnderFromTheKeyCache(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withKeyCache(t)
		cfg := over(b)
		own := h.restart(cfg).write()
		b.Set(outage())
		cfg.Members[0].SettingsID = "another encryption context"
		n := h.restart(cfg)
		if _, err := n.tryWrite(false); err == nil {
			t.Error("wrote under a KEK that these settings may not open")
		}
		n.mustRead(own)
	})
}

func TestAKEKFromADecryptIsNeverWrittenUnder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withKeyCache(t)
		planted := writeApart(t, 1, over(b))[0]
		h.restart(over(b)).mustRead(planted)
		b.Set(outage())
		if sameKEK(h.restart(over(b)).write(), planted) {
			t.Error("wrote under it")
		}
	})
}

func TestALockOutlivesARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all, h := fakes("a", "b"), withKeyCache(t)
		cfg := over(all...)
		own := h.restart(cfg).write()
		all[0].Set(denial())
		advance(time.Minute)
		if files := filesIn(t, h.KeyCacheDir); len(files) > 0 {
			t.Errorf("a locked keyring keeps %v", files)
		}

		all[0].Set(outage())
		n := h.restart(cfg)
		advance(time.Minute)
		n.wantPhase(Locked)
		n.wantUnopened(own)
		_, err := n.status()
		wantWords(t, err, "locked by backend a", "injected denied")

		all[0].Set(nil)
		advance(5 * time.Second)
		n.mustRead(own)
		all[0].Set(outage())
		h.restart(cfg).mustRead(own)
	})
}

func TestAConfigEndsARememberedLock(t *testing.T) {
	for name, change := range map[string]func(*Config){
		"failover": func(cfg *Config) { cfg.Members[0].OnAccessDenied = policy.Failover },
		"removal":  func(cfg *Config) { cfg.Members = cfg.Members[1:] },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				all, h := fakes("a", "b"), withState(t)
				cfg := over(all...)
				own := h.restart(cfg).write()
				all[0].Set(denial())
				advance(time.Minute)
				h.stop()
				all[0].Set(outage())
				change(&cfg)
				n := h.restart(cfg)
				n.mustRead(own, n.write())
			})
		})
	}
}

func TestTheKeyCacheRevivesNothingRevoked(t *testing.T) {
	for name, revoke := range map[string]func(*host, Config, *fakebackend.Backend){
		"while running": func(_ *host, _ Config, b *fakebackend.Backend) {
			b.Set(denial())
			advance(62 * time.Minute)
			b.Set(outage())
		},
		"while stopped": func(h *host, _ Config, b *fakebackend.Backend) {
			h.stop()
			b.Set(fakebackend.Slow(time.Second, denial()))
		},
		"while stopped, and then cut off": func(h *host, cfg Config, b *fakebackend.Backend) {
			h.stop()
			b.Set(denial())
			h.restart(cfg)
			advance(time.Second)
			b.Set(outage())
		},
	} {
		for _, part := range []string{"exit", "failover", "decryptOnly"} {
			t.Run(name+", "+part, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					all, h := fakes("revoked", "other"), withKeyCache(t)
					old := writeApart(t, 1, over(all[0]))[0]
					cfg := over(all[0])
					switch part {
					case "failover":
						cfg.Members[0].OnAccessDenied = policy.Failover
					case "decryptOnly":
						cfg = over(all[1], all[0])
						cfg.Members[1].DecryptOnly = true
					}
					h.restart(cfg).mustRead(old)
					revoke(h, cfg, all[0])
					n := h.restart(cfg)
					for range 3 {
						n.wantUnopened(old)
						advance(4 * time.Second)
					}
				})
			})
		}
	}
}

func TestTheLeaseRunsOnAcrossRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withKeyCache(t)
		cfg := over(b)
		own := h.restart(cfg).write()
		b.Set(outage())
		h.stop()
		// The boot clock is not simulated, so the file is made older instead.
		keys := store.NewKeyCache(h.KeyCacheDir, h.Socket)
		state := store.NewState(h.StateDir, h.Socket)
		record, err := state.ReadKeyring()
		testbed.Must(t, err)
		cached, err := keys.Load(record.CacheID)
		testbed.Must(t, err)
		cached[0].Opened = time.Now().Add(-23 * time.Hour)
		keys.Put(cached[0])
		keys.Release()

		for range 2 {
			h.restart(over(b)).mustRead(own)
		}
		advance(61 * time.Minute)
		h.running.wantUnopened(own)
		h.restart(over(b)).wantUnopened(own)
	})
}

func TestMessagesAreReservedInBlocks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withState(t)
		n := h.restart(over(b))
		const used = 5*messageBlock + 7
		n.kek().messages.sealed.Store(used)
		own := n.write()
		record, err := store.NewState(h.StateDir, h.Socket).ReadKeyring()
		if err != nil || record.Own.Reserved <= used {
			t.Fatalf("stored %+v, %v", record.Own, err)
		}
		n = h.restart(over(b))
		if count := n.kek().messages.sealed.Load(); count <= used || !sameKEK(n.write(), own) {
			t.Errorf("the count went on from %d", count)
		}
	})
}

func TestAKEKThatCannotBeCountedIsReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withState(t)
		n := h.restart(over(b))
		own := n.write()
		moved := filepath.Join(testbed.TmpfsDir(t), "moved")
		testbed.Must(t, errors.Join(os.Rename(h.StateDir, moved), os.WriteFile(h.StateDir, nil, 0o600)))
		n.kek().messages.sealed.Store(2 * messageBlock)
		n.mustRead(n.write())
		advance(time.Minute)
		next := n.write()
		if sameKEK(next, own) || n.Report().Directories[0].Problem == nil {
			t.Errorf("the KEK stayed, or nothing is reported: %+v", n.Report().Directories)
		}

		testbed.Must(t, os.Remove(h.StateDir))
		advance(2 * checkInterval)
		if !sameKEK(h.restart(over(b)).write(), next) {
			t.Error("the mended directory was not filled again")
		}
	})
}

func TestNoKEKIsInStateDir(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := withKeyCache(t)
		n := h.restart(over(fakes("a")...))
		n.write()
		kek := n.snapshot.Load().key.Secret()
		h.stop()
		holdsKEK := func(dir string) bool {
			var all []byte
			for _, file := range filesIn(t, dir) {
				content, err := os.ReadFile(file)
				testbed.Must(t, err)
				all = append(all, content...)
			}
			found := bytes.Contains(all, kek[:]) || bytes.Contains(all, hex.AppendEncode(nil, kek[:]))
			// Inside a longer text, base64 has three alignments.
			for skip := range 3 {
				found = found || bytes.Contains(all, base64.StdEncoding.AppendEncode(nil, kek[skip:skip+24]))
			}
			return found
		}
		if holdsKEK(h.StateDir) || !holdsKEK(h.KeyCacheDir) {
			t.Error("want the KEK in keyCacheDir alone")
		}
	})
}

func TestDamagedDirectoriesStopNothing(t *testing.T) {
	for name, damage := range map[string]func(file string) error{
		"emptied":   func(file string) error { return os.Truncate(file, 0) },
		"truncated": func(file string) error { return os.Truncate(file, 60) },
		"junk":      func(file string) error { return os.WriteFile(file, bytes.Repeat([]byte{0, 0xff}, 1<<17), 0o600) },
		"a link":    func(file string) error { return errors.Join(os.Remove(file), os.Symlink("/dev/zero", file)) },
		"open to others": func(file string) error {
			return os.Chmod(file, 0o666) //nolint:gosec // That is the damage.
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b, h := fakes("a")[0], withKeyCache(t)
				own := h.restart(over(b)).write()
				h.stop()
				for _, file := range append(filesIn(t, h.StateDir), filesIn(t, h.KeyCacheDir)...) {
					testbed.Must(t, damage(file))
				}
				n := h.restart(over(b))
				n.mustRead(own)
				for _, d := range n.Report().Directories {
					if d.Damage == nil || d.Problem != nil {
						t.Errorf("reported %+v", d)
					}
				}
				b.Set(outage())
				h.restart(over(b)).mustRead(own)
			})
		})
	}
}

func TestTwoKeyringsOnOneDirectory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h := fakes("a")[0], withKeyCache(t)
		own := h.restart(over(b)).write()

		twin := (&host{t: t, Options: h.Options}).restart(over(b))
		twin.mustRead(own)
		if sameKEK(twin.write(), own) || !strings.Contains(twin.Report().Directories[0].GetProblem(), "is using it") {
			t.Errorf("the twin shares the KEK, or reports %+v", twin.Report().Directories)
		}
		twin.stop()

		neighbour := &host{t: t, Options: h.Options}
		neighbour.Socket = "/run/other.sock"
		if n := neighbour.restart(over(b)); sameKEK(n.write(), own) || n.Report().Directories[0].Problem != nil {
			t.Errorf("another socket shares the KEK, or reports %+v", n.Report().Directories)
		}
		b.Set(outage())
		if !sameKEK(h.restart(over(b)).write(), own) {
			t.Error("the first keyring lost its KEK")
		}
	})
}

func TestAClonedDirectoryGivesOnlyItsHeaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, h, clone := fakes("a")[0], withState(t), withState(t)
		own := h.restart(over(b)).write()
		advance(checkInterval)
		testbed.Must(t, os.CopyFS(clone.StateDir, os.DirFS(h.StateDir)))
		n := clone.restart(over(b))
		if sameKEK(n.write(), own) || !strings.Contains(n.Report().Directories[0].GetDamage(), "was copied") {
			t.Errorf("the clone shares the KEK, or reports %+v", n.Report().Directories)
		}
		advance(time.Second)
		b.Set(outage())
		n.mustRead(own)
	})
}

func TestTheAgeOfAKEKAcrossRestarts(t *testing.T) {
	const day = 24 * time.Hour
	for _, tc := range []struct {
		age  time.Duration
		kept bool
	}{{8 * day, true}, {89 * day, true}, {91 * day, false}, {-3650 * day, true}} {
		synctest.Test(t, func(t *testing.T) {
			b, h := fakes("a")[0], withState(t)
			own := h.restart(over(b)).write()
			h.stop()
			state := store.NewState(h.StateDir, h.Socket)
			record, err := state.ReadKeyring()
			testbed.Must(t, err)
			record.Own.Created = time.Now().Add(-tc.age)
			testbed.Must(t, state.WriteKeyring(record))
			state.Release()

			n := h.restart(over(b))
			if sameKEK(n.write(), own) != tc.kept || n.kek().created.After(time.Now()) {
				t.Errorf("at the age of %v, want kept to be %t; it is from %v", tc.age, tc.kept, n.kek().created)
			}
		})
	}
}
